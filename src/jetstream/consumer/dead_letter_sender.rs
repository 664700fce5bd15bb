//! Decides when each dead letter is sent. A new one goes at once, and is tried again only while a stream may capture it.
//!
//! Retries come in rounds, further and further apart. A round ends after a few letters unless they are stored, and the
//! next goes on from there, so neither a backlog floods whoever overhears nor one bad letter blocks the others.

use std::collections::VecDeque;

use super::dead_letters::{LETTERS_MAX, Letters};
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SECOND, SteadyTime};

/// With this much unanswered, the next letter waits.
const AWAY_MAX: usize = 256;
const AWAY_BYTES_ENOUGH: usize = 1 << 20;
/// A letter that has had no answer for this long may be sent again. A later answer still counts.
const PATIENCE: Nanos = Nanos::from_secs(5);
/// Between rounds. The longest is well within a stream's usual duplicate window.
const GAP: (Nanos, Nanos) = (SECOND, Nanos::from_secs(30));
/// What a round may send without any being stored.
const ROUND_LETTERS: u32 = 32;

struct Away {
    seq: StreamSeq,
    bytes: usize,
    until: SteadyTime,
    is_retry: bool,
}

pub struct DeadLetterSender {
    pub subject: String,
    /// A refusal has been logged, and nothing stored since.
    pub has_complained: bool,
    /// Those that have yet to be sent. A round finds any that did not fit.
    fresh: VecDeque<StreamSeq>,
    away: VecDeque<Away>,
    /// A round goes from where the last one stopped to the end, and then from the start to there.
    round_from: StreamSeq,
    /// `NONE` between rounds.
    round_until: StreamSeq,
    second_leg_until: StreamSeq,
    /// How many more it may send.
    credit: u32,
    round_at: Option<SteadyTime>,
    gap: Nanos,
    /// This round has sent letters, and none has been stored.
    is_in_vain: bool,
}

impl DeadLetterSender {
    /// It starts with a round, for what was owed before.
    pub fn new(subject: &str) -> Self {
        Self {
            subject: subject.into(),
            has_complained: false,
            fresh: VecDeque::new(),
            away: VecDeque::new(),
            round_from: StreamSeq::NONE,
            round_until: StreamSeq::NONE,
            second_leg_until: StreamSeq::NONE,
            credit: 0,
            round_at: Some(SteadyTime::ZERO),
            gap: GAP.0,
            is_in_vain: false,
        }
    }

    pub fn handle_owed(&mut self, now: SteadyTime, seq: StreamSeq) {
        if self.fresh.len() < LETTERS_MAX {
            self.fresh.push_back(seq);
        }
        self.round_at.get_or_insert(now + self.gap);
    }

    pub fn has_work(&self) -> bool {
        (!self.fresh.is_empty() || self.credit > 0)
            && self.away.len() < AWAY_MAX
            && self.away.iter().map(|away| away.bytes).sum::<usize>() < AWAY_BYTES_ENOUGH
    }

    /// It stays the next until it is sent, or is not owed any more.
    pub fn next(&mut self, letters: &Letters) -> Option<StreamSeq> {
        while self.fresh.front().is_some_and(|&seq| letters.get(seq).is_none()) {
            self.fresh.pop_front();
        }
        if !self.has_work() {
            return None;
        }
        self.fresh.front().copied().or_else(|| self.next_of_round(letters))
    }

    fn next_of_round(&mut self, letters: &Letters) -> Option<StreamSeq> {
        while self.round_until != StreamSeq::NONE {
            let is_here = |seq: &StreamSeq| self.away.iter().all(|away| away.seq != *seq);
            if let Some(seq) = letters.seqs_from(self.round_from).find(is_here).filter(|&seq| seq < self.round_until) {
                return Some(seq);
            }
            (self.round_from, self.round_until) = (StreamSeq::NONE, std::mem::take(&mut self.second_leg_until));
        }
        self.credit = 0;
        None
    }

    /// `awaited_bytes` is its size, if an answer may come.
    pub fn handle_sent(&mut self, now: SteadyTime, seq: StreamSeq, awaited_bytes: Option<usize>) {
        let is_retry = self.fresh.pop_front().is_none();
        if is_retry {
            (self.round_from, self.credit, self.is_in_vain) = (seq.next(), self.credit - 1, true);
        }
        self.away.extend(awaited_bytes.map(|bytes| Away { seq, bytes, until: now + PATIENCE, is_retry }));
    }

    pub fn handle_answer(&mut self, seq: StreamSeq, is_stored: bool) {
        let away = self.away.iter().position(|away| away.seq == seq).and_then(|place| self.away.remove(place));
        self.has_complained &= !is_stored;
        if is_stored && away.is_some_and(|away| away.is_retry) {
            (self.gap, self.is_in_vain) = (GAP.0, false);
            self.credit = self.credit.saturating_add(if self.round_until == StreamSeq::NONE { 0 } else { 2 });
        }
    }

    pub fn handle_timeout(
        &mut self,
        now: SteadyTime,
        letters: Option<&Letters>,
        is_captured: impl FnOnce(&str) -> bool,
    ) {
        self.away.retain(|away| away.until > now);
        if self.round_at.take_if(|at| *at <= now).is_none() {
            return;
        }
        if std::mem::take(&mut self.is_in_vain) {
            self.gap = (2 * self.gap).min(GAP.1);
        }
        if letters.is_none_or(|letters| letters.len() == 0) {
            (self.gap, self.credit, self.round_until) = (GAP.0, 0, StreamSeq::NONE);
            return self.fresh.shrink_to_fit();
        }
        (self.round_until, self.second_leg_until) = (StreamSeq::MAX, self.round_from);
        (self.gap, self.credit) = if is_captured(&self.subject) { (self.gap, ROUND_LETTERS) } else { (GAP.0, 0) };
        self.round_at = Some(now + self.gap);
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        self.round_at.into_iter().chain(self.away.front().map(|away| away.until)).min()
    }
}
