//! Takes messages out of a stream: for its limits and rollups, and once its consumers no longer need them.
//!
//! Rollups are finished and limits enforced before the next command or delivery, so no client sees either half done.

pub mod agenda;
mod ages;
mod clock_steps;
pub mod deadlines;
mod expiry;
pub mod sweep;

use smallvec::SmallVec;

use self::agenda::{Removals, Scope};
use super::Stream;
use crate::base::ids::StreamSeq;
use crate::base::time::{Clock, Nanos};
use crate::jetstream::api::{Discard, Retention, StreamConfig};
use crate::jetstream::consumer::ConsumerId;
use crate::jetstream::context::Context;
use crate::store::{Filter, Found, MatchScan, SubjectId, SubjectPass, Wait, cost};

/// A stream that nobody is using expires messages and ids no more often than this.
const EXPIRY_GRAIN: Nanos = Nanos::from_millis(20);

/// Removals that are owed.
#[derive(Default)]
pub struct Backlog {
    /// They may be over `max_msgs_per_subject`: one for each message of the last command.
    added_to: SmallVec<[SubjectId; 2]>,
    /// Any subject from here on may be.
    subjects: Option<SubjectPass>,
}

impl Backlog {
    /// After an update, or a restart, which may have come between a change and the removals that it called for.
    pub fn after_change(config: &StreamConfig) -> Self {
        // A subject that refuses messages at its limit keeps those that it has when that is lowered.
        let trims_subjects = config.max_msgs_per_subject > 0 && !config.discard_new_per_subject;
        Self { added_to: SmallVec::new(), subjects: trims_subjects.then(SubjectPass::default) }
    }

    #[inline]
    pub fn note_added(&mut self, config: &StreamConfig, subject: SubjectId) {
        if config.max_msgs_per_subject > 0 {
            self.added_to.push(subject);
        }
    }
}

/// Whether to tell of pending messages that a removal takes away.
#[derive(Clone, Copy, PartialEq)]
pub enum Removal {
    Announced,
    Silent,
}

impl Stream {
    #[inline]
    pub(super) fn enforce_limits(&mut self, cx: &mut Context) -> Result<(), Wait> {
        if !self.sweeps.is_empty() {
            self.sweep(cx)?;
        }
        if !self.agenda.rollups.is_empty() {
            self.roll_up(cx)?;
        }
        while let Some(&subject) = self.backlog.added_to.last() {
            self.trim_subject(cx, subject)?;
            self.backlog.added_to.pop();
        }
        if self.backlog.subjects.is_some() {
            self.trim_all_subjects(cx)?;
        }
        // A marker may be larger than the message that it replaces, so the limits of size come last.
        self.remove_expired(cx)?;
        // Under `discard: new`, a stream that is over a lowered limit refuses messages until it is below.
        while self.config.discard == Discard::Old && self.is_over_limit() {
            self.store.spend(0)?;
            let Some(first) = self.store.first_from(StreamSeq::NONE)? else { break };
            self.evict(cx, &first);
        }
        Ok(())
    }

    #[inline]
    fn is_over_limit(&self) -> bool {
        let (max_msgs, totals) = (self.config.max_msgs, self.store.totals());
        max_msgs > 0 && totals.messages > max_msgs as u64 || totals.bytes > self.bytes_max
    }

    /// It comes before the limits, which then remove nothing that it has made room for.
    fn roll_up(&mut self, cx: &mut Context) -> Result<(), Wait> {
        while let Some(Removals { scope, before }) = self.agenda.rollups.front() {
            self.store.spend(0)?;
            let oldest = match scope {
                Scope::All => self.store.first_from(StreamSeq::NONE)?,
                Scope::Subject(id) => self.store.first_of(*id)?,
                Scope::Matching(filter) => {
                    let begin = || Box::new(MatchScan::new(Filter::new([filter])));
                    self.agenda.matches.get_or_insert_with(begin).next(&self.store)?
                }
            };
            if let Some(found) = oldest.filter(|found| found.entry.seq < *before) {
                self.remove(cx, &found, Removal::Silent);
                continue;
            }
            // As after a purge, consumers move up to the first message.
            if *scope == Scope::All {
                let first = oldest.map_or(self.store.totals().last_seq.next(), |found| found.entry.seq);
                self.consumers.handle_purge(first, false);
            }
            self.agenda.rollups.pop_front();
            self.agenda.matches = None;
        }
        Ok(())
    }

    #[inline]
    fn trim_subject(&mut self, cx: &mut Context, subject: SubjectId) -> Result<(), Wait> {
        while self.store.count_of(subject) > self.config.max_msgs_per_subject as u64 {
            self.store.spend(0)?;
            self.store.first_of(subject)?.inspect(|oldest| self.evict(cx, oldest));
        }
        Ok(())
    }

    #[cold]
    fn trim_all_subjects(&mut self, cx: &mut Context) -> Result<(), Wait> {
        while let Some(pass) = &mut self.backlog.subjects
            && let Some(subject) = self.store.next_subject(pass, &Filter::default())?
        {
            self.trim_subject(cx, subject)?;
            self.backlog.subjects.iter_mut().for_each(SubjectPass::advance);
        }
        self.backlog.subjects = None;
        Ok(())
    }

    /// Forgets old ids, and sets the time to look at those, the messages and the schedules again.
    pub(super) fn expire(&mut self, clock: Clock) {
        let (window, ages) = (self.config.duplicate_window, &self.agenda.ages);
        self.store.expire_ids(|seq, time| ages.start(seq, time) > clock.time_of_day - window);
        _ = self.agenda.forget_cleared(&self.store);
        let id =
            self.store.oldest_id().map(|oldest| self.start_of_age(oldest, clock.time_of_day).saturating_add(window));
        let message = self.next_expiry(clock.time_of_day).ok().flatten();
        let soonest = [id, message, self.next_firing()].into_iter().flatten().min();
        self.expire_at = soonest.map(|at| clock.timer_for(at).max(clock.now + EXPIRY_GRAIN));
    }

    #[inline]
    pub(super) fn remove(&mut self, cx: &mut Context, found: &Found, removal: Removal) {
        self.withdraw(cx, found, removal);
        self.store.remove(found);
        self.has_made_room = true;
    }

    /// Removes a message for a limit, which a restart would do again.
    #[inline]
    pub(super) fn evict(&mut self, cx: &mut Context, found: &Found) {
        self.withdraw(cx, found, Removal::Announced);
        self.store.remove(found);
    }

    /// Takes a message that is about to be removed away from the consumers.
    #[inline]
    pub(super) fn withdraw(&mut self, cx: &mut Context, found: &Found, removal: Removal) {
        self.agenda.forget(found.entry.seq);
        let (consumers, mut cx) = self.lend_to_consumers(cx);
        consumers.handle_removal(&mut cx, found, removal == Removal::Announced);
    }

    /// Removes a message whose record turned out to be damaged.
    #[cold]
    pub(super) fn lose(&mut self, cx: &mut Context, found: &Found) {
        tracing::error!("Stream '{}' has lost message {} to damage on disk", self.config.name, found.entry.seq.0);
        self.store.report_lost(found);
        self.remove(cx, found, Removal::Announced);
    }

    /// Removes a message that a consumer is done with, if the retention policy says so.
    #[inline]
    pub(super) fn release_message(&mut self, cx: &mut Context, found: &Found) {
        if self.config.retention == Retention::WorkQueue
            || self.keeps_for_consumers() && self.keeper_of(found).is_none()
        {
            self.remove(cx, found, Removal::Silent);
        }
    }

    /// A consumer that needs this message.
    pub(super) fn keeper_of(&mut self, found: &Found) -> Option<ConsumerId> {
        self.store.charge(cost::MATCH);
        self.consumers.find_matching(self.store.subject(found.entry.subject), |consumer| {
            self.store.charge(4);
            consumer.needs(&self.store, found)
        })
    }
}
