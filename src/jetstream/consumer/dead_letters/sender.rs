//! Decides when each dead letter is sent. A new one goes at once, and is tried again only while a stream may capture it.
//!
//! Retries come in rounds, further and further apart. A round ends after a few letters unless they are stored, and the
//! next goes on from there. So a backlog floods no client that subscribes too, and one bad letter blocks no others.

use std::collections::VecDeque;

use super::{DEAD_LETTERS_MAX, DeadLetters};
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SECOND, SteadyTime};

/// With this much unanswered, the next letter waits.
const IN_FLIGHT_MAX: usize = 256;
const IN_FLIGHT_BYTES_ENOUGH: usize = 1 << 20;
/// A letter that has had no answer for this long may be sent again. A later answer still counts.
const ANSWER_TIMEOUT: Nanos = Nanos::from_secs(5);
/// The time between rounds. The longest is well within a stream's usual duplicate window.
const BACKOFF_MIN: Nanos = SECOND;
const BACKOFF_MAX: Nanos = Nanos::from_secs(30);
/// The letters that a round may send without any being stored.
const ROUND_LETTERS: u32 = 32;

/// A letter that has been sent and not answered.
struct InFlight {
    seq: StreamSeq,
    bytes: usize,
    expires_at: SteadyTime,
    is_retry: bool,
}

pub struct DeadLetterSender {
    subject: String,
    /// A refusal has been logged, and no letter has been stored since.
    has_logged_refusal: bool,
    /// The letters that have never been sent. A round finds any that did not fit.
    unsent: VecDeque<StreamSeq>,
    in_flight: VecDeque<InFlight>,
    /// A round goes from where the last one stopped to the end, and then from the start to there.
    round_from: StreamSeq,
    /// `NONE` between rounds.
    round_until: StreamSeq,
    /// Where the round ends once it has wrapped around to the start.
    wrapped_until: StreamSeq,
    /// How many more letters the round may send.
    credit: u32,
    round_at: Option<SteadyTime>,
    backoff: Nanos,
    /// This round has sent letters, and none has been stored.
    is_round_failing: bool,
}

impl DeadLetterSender {
    /// A new sender starts with a round, for the letters that were owed before.
    pub fn new(subject: &str) -> Self {
        Self {
            subject: subject.into(),
            has_logged_refusal: false,
            unsent: VecDeque::new(),
            in_flight: VecDeque::new(),
            round_from: StreamSeq::NONE,
            round_until: StreamSeq::NONE,
            wrapped_until: StreamSeq::NONE,
            credit: 0,
            round_at: Some(SteadyTime::ZERO),
            backoff: BACKOFF_MIN,
            is_round_failing: false,
        }
    }

    pub fn subject(&self) -> &str {
        &self.subject
    }

    pub fn handle_owed(&mut self, now: SteadyTime, seq: StreamSeq) {
        if self.unsent.len() < DEAD_LETTERS_MAX {
            self.unsent.push_back(seq);
        }
        self.round_at.get_or_insert(now + self.backoff);
    }

    pub fn has_work(&self) -> bool {
        (!self.unsent.is_empty() || self.credit > 0)
            && self.in_flight.len() < IN_FLIGHT_MAX
            && self.in_flight.iter().map(|letter| letter.bytes).sum::<usize>() < IN_FLIGHT_BYTES_ENOUGH
    }

    /// The letter to send now. It stays the next until it is sent, or is not owed any more.
    pub fn next(&mut self, owed: &DeadLetters) -> Option<StreamSeq> {
        while self.unsent.front().is_some_and(|&seq| owed.get(seq).is_none()) {
            self.unsent.pop_front();
        }
        if !self.has_work() {
            return None;
        }
        self.unsent.front().copied().or_else(|| self.next_of_round(owed))
    }

    fn next_of_round(&mut self, owed: &DeadLetters) -> Option<StreamSeq> {
        while self.round_until != StreamSeq::NONE {
            let is_idle = |seq: &StreamSeq| self.in_flight.iter().all(|letter| letter.seq != *seq);
            if let Some(seq) = owed.seqs_from(self.round_from).find(is_idle).filter(|&seq| seq < self.round_until) {
                return Some(seq);
            }
            self.round_from = StreamSeq::NONE;
            self.round_until = std::mem::take(&mut self.wrapped_until);
        }
        self.credit = 0;
        None
    }

    /// `awaited_bytes` is the letter's size, if an answer may come.
    pub fn handle_sent(&mut self, now: SteadyTime, seq: StreamSeq, awaited_bytes: Option<usize>) {
        let is_retry = self.unsent.pop_front().is_none();
        if is_retry {
            self.round_from = seq.next();
            self.credit -= 1;
            self.is_round_failing = true;
        }
        let expires_at = now + ANSWER_TIMEOUT;
        self.in_flight.extend(awaited_bytes.map(|bytes| InFlight { seq, bytes, expires_at, is_retry }));
    }

    pub fn handle_answer(&mut self, seq: StreamSeq, is_stored: bool) {
        let place = self.in_flight.iter().position(|letter| letter.seq == seq);
        let letter = place.and_then(|place| self.in_flight.remove(place));
        self.has_logged_refusal &= !is_stored;
        if is_stored && letter.is_some_and(|letter| letter.is_retry) {
            self.backoff = BACKOFF_MIN;
            self.is_round_failing = false;
            self.credit = self.credit.saturating_add(if self.round_until == StreamSeq::NONE { 0 } else { 2 });
        }
    }

    /// Returns true for the first refusal since a letter was last stored.
    pub fn should_log_refusal(&mut self) -> bool {
        !std::mem::replace(&mut self.has_logged_refusal, true)
    }

    /// Gives up waiting for late answers, and starts a round if one is due. `is_captured` is asked about the subject.
    pub fn handle_timeout(
        &mut self,
        now: SteadyTime,
        owed: Option<&DeadLetters>,
        is_captured: impl FnOnce(&str) -> bool,
    ) {
        self.in_flight.retain(|letter| letter.expires_at > now);
        if self.round_at.take_if(|at| *at <= now).is_none() {
            return;
        }
        if std::mem::take(&mut self.is_round_failing) {
            self.backoff = (2 * self.backoff).min(BACKOFF_MAX);
        }
        if owed.is_none_or(|owed| owed.len() == 0) {
            self.backoff = BACKOFF_MIN;
            self.credit = 0;
            self.round_until = StreamSeq::NONE;
            return self.unsent.shrink_to_fit();
        }
        self.round_until = StreamSeq::MAX;
        self.wrapped_until = self.round_from;
        if is_captured(&self.subject) {
            self.credit = ROUND_LETTERS;
        } else {
            self.credit = 0;
            self.backoff = BACKOFF_MIN;
        }
        self.round_at = Some(now + self.backoff);
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        self.round_at.into_iter().chain(self.in_flight.front().map(|letter| letter.expires_at)).min()
    }
}
