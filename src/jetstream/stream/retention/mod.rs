//! Takes messages out of a stream: for its limits and rollups, and once its consumers no longer need them.
//!
//! Rollups are finished and limits enforced before the next command or delivery, so no client sees either half done.

mod cleanup;
mod clock_steps;
mod expiry;
pub mod sweep;

pub use self::cleanup::Cleanup;
use super::Stream;
use super::state::{Change, ClockStep, OwedRollup, RollupScope};
use crate::base::ids::StreamSeq;
use crate::base::time::{Clock, Nanos, Timestamp};
use crate::jetstream::api::{Discard, Retention};
use crate::jetstream::consumer::ConsumerId;
use crate::jetstream::context::Context;
use crate::store::{Condition, Filter, Found, MatchScan, SubjectId, SubjectPass, Wait, cost};

/// A stream that nobody is using expires messages and ids no more often than this.
const EXPIRY_GRAIN: Nanos = Nanos::from_millis(20);

/// Whether to tell of pending messages that a removal takes away.
#[derive(Clone, Copy, PartialEq)]
pub enum Removal {
    Announced,
    Silent,
}

impl Stream {
    #[inline]
    pub(super) fn enforce_limits(&mut self, cx: &mut Context) -> Result<(), Wait> {
        if !self.cleanup.sweeps.is_empty() {
            self.sweep(cx)?;
        }
        if !self.state.rollups().is_empty() {
            self.roll_up(cx)?;
        }
        while let Some(&subject) = self.cleanup.added_to.last() {
            self.trim_subject(cx, subject)?;
            self.cleanup.added_to.pop();
        }
        if self.cleanup.subjects.is_some() {
            self.trim_all_subjects(cx)?;
        }
        // A marker may be larger than the message that it replaces, so the limits of size come last.
        self.remove_expired(cx)?;
        // Under `discard: new`, a stream that is over a lowered limit refuses messages until it is below.
        while self.state.config().discard == Discard::Old && self.is_over_limit() {
            self.state.store().spend(0)?;
            let Some(first) = self.state.store().first_from(StreamSeq::NONE)? else { break };
            self.evict(cx, &first);
        }
        Ok(())
    }

    #[inline]
    fn is_over_limit(&self) -> bool {
        let (max_msgs, totals) = (self.state.config().max_msgs, self.state.store().totals());
        max_msgs > 0 && totals.messages > max_msgs as u64 || totals.bytes > self.ingest.bytes_max
    }

    /// Rollups come before the limits, which then remove nothing that a rollup has made room for.
    fn roll_up(&mut self, cx: &mut Context) -> Result<(), Wait> {
        while let Some(&OwedRollup { ref scope, before }) = self.state.rollups().front() {
            let is_of_all = *scope == RollupScope::All;
            self.state.store().spend(0)?;
            let oldest = match scope {
                RollupScope::All => self.state.store().first_from(StreamSeq::NONE)?,
                &RollupScope::Subject(id) => self.state.store_mut().first_of(id)?,
                RollupScope::Matching(filter) => {
                    let begin = || Box::new(MatchScan::new(Filter::new([filter])));
                    self.cleanup.rollup_scan.get_or_insert_with(begin).next(self.state.store())?
                }
            };
            if let Some(found) = oldest.filter(|found| found.entry.seq < before) {
                self.remove(cx, &found, Removal::Silent);
                continue;
            }
            // As after a purge, consumers move up to the first message.
            if is_of_all {
                let first = oldest.map_or(self.state.store().totals().last_seq.next(), |found| found.entry.seq);
                self.state.consumers_mut().handle_purge(first, false);
            }
            self.state.drop_finished_rollup();
            self.cleanup.rollup_scan = None;
        }
        Ok(())
    }

    #[inline]
    fn trim_subject(&mut self, cx: &mut Context, subject: SubjectId) -> Result<(), Wait> {
        while self.state.store().count_of(subject) > self.state.config().max_msgs_per_subject as u64 {
            self.state.store().spend(0)?;
            self.state.store_mut().first_of(subject)?.inspect(|oldest| self.evict(cx, oldest));
        }
        Ok(())
    }

    #[cold]
    fn trim_all_subjects(&mut self, cx: &mut Context) -> Result<(), Wait> {
        while let Some(pass) = &mut self.cleanup.subjects
            && let Some(subject) = self.state.store().next_subject(pass, &Filter::default())?
        {
            self.trim_subject(cx, subject)?;
            self.cleanup.subjects.iter_mut().for_each(SubjectPass::advance);
        }
        self.cleanup.subjects = None;
        Ok(())
    }

    /// Forgets old ids, and sets the time to look at those, the messages and the schedules again.
    pub(super) fn expire(&mut self, clock: Clock) {
        let window = self.state.config().duplicate_window;
        self.state.expire_ids(clock.time_of_day);
        _ = self.state.forget_deadlines_of_cleared();
        let id = self
            .state
            .store()
            .oldest_id()
            .map(|oldest| self.state.age_start_of_oldest(oldest, clock.time_of_day).saturating_add(window));
        let message = self.next_expiry(clock.time_of_day).ok().flatten();
        let soonest = [id, message, self.next_firing()].into_iter().flatten().min();
        self.cleanup.expire_at = soonest.map(|at| clock.timer_for(at).max(clock.now + EXPIRY_GRAIN));
    }

    /// The context has the time of day after the step.
    #[cold]
    pub fn handle_clock_step(&mut self, cx: &Context, size: Nanos) {
        if *self.state.store().condition() != Condition::Ready || self.role.is_restoring() {
            return;
        }
        let step = ClockStep { last_seq: self.state.store().totals().last_seq, size };
        if self.state.store().totals().messages > 0 || self.state.store().oldest_id().is_some() {
            self.state.change(Change::ClockStepped(step));
        }
        self.cleanup.stalled_until = Timestamp::ZERO;
        if !self.state.schedules().is_empty() {
            self.cleanup.replans.push(step);
        }
        self.state.consumers_mut().handle_clock_step(cx.clock(), size);
    }

    #[inline]
    pub(super) fn remove(&mut self, cx: &mut Context, found: &Found, removal: Removal) {
        self.remove_from_consumers(cx, found, removal);
        self.state.remove(found);
        self.cleanup.has_made_room = true;
    }

    /// Removes a message for a limit, which a restart would do again.
    #[inline]
    pub(super) fn evict(&mut self, cx: &mut Context, found: &Found) {
        self.remove_from_consumers(cx, found, Removal::Announced);
        self.state.remove(found);
    }

    /// Takes a message that is about to be removed away from the consumers.
    #[inline]
    pub(super) fn remove_from_consumers(&mut self, cx: &mut Context, found: &Found, removal: Removal) {
        let mut stream = self.access();
        let (consumers, mut cx) = stream.lend_to_consumers(cx);
        consumers.handle_removal(&mut cx, found, removal == Removal::Announced);
    }

    /// Removes a message whose record turned out to be damaged.
    #[cold]
    pub(super) fn remove_damaged(&mut self, cx: &mut Context, found: &Found) {
        tracing::error!(
            "Stream '{}' has lost message {} to damage on disk",
            self.state.config().name,
            found.entry.seq.0
        );
        self.state.store_mut().report_lost(found);
        self.remove(cx, found, Removal::Announced);
    }

    /// Removes a message that a consumer is done with, if the retention policy says so.
    #[inline]
    pub(super) fn release_message(&mut self, cx: &mut Context, found: &Found) {
        if self.state.config().retention == Retention::WorkQueue
            || self.state.keeps_for_consumers() && self.consumer_needing(found).is_none()
        {
            self.remove(cx, found, Removal::Silent);
        }
    }

    /// A consumer that needs this message.
    pub(super) fn consumer_needing(&mut self, found: &Found) -> Option<ConsumerId> {
        self.state.store().charge(cost::MATCH);
        let (consumers, store, _) = self.state.split_consumers();
        consumers.find_matching(store.subject(found.entry.subject), |consumer| {
            store.charge(4);
            consumer.needs(store, found)
        })
    }
}
