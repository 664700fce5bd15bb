//! Stores the messages that schedules call for.
//!
//! A firing is one group with the schedule's next time, or with its removal, so no crash loses or doubles one. Firings
//! that were missed while the broker was down become one. They take turns with commands, and never hold those up.

use super::schedules::{firing_headers, is_publishable, pattern_of};
use super::{Checked, EarlierDrafts, Producer};
use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SECOND, Timestamp};
use crate::jetstream::api::ApiError;
use crate::jetstream::api::message::directives::Directives;
use crate::jetstream::context::Context;
use crate::jetstream::stream::Stream;
use crate::jetstream::stream::error::{CommandError, refuse_if};
use crate::jetstream::stream::flow_control::pacing::UNWRITTEN_BYTES_ENOUGH;
use crate::jetstream::stream::state::{Change, Due, UNPLANNED};
use crate::store::{Access, Content, Wait};

/// The wait after a firing was refused for want of space, and after its zone could not be found.
const RETRY_AFTER: Nanos = SECOND;
const ZONE_RETRY_AFTER: Nanos = Nanos::from_secs(60);
/// What a firing is charged, besides its bytes.
const FIRING_COST: u32 = 2_000;

/// A message's headers and payload.
type Body = (Vec<u8>, Vec<u8>);

/// Whether a refusal may pass. One that is about the message itself would come again.
fn may_pass(error: &ApiError) -> bool {
    ![ApiError::message_too_large(), ApiError::headers_too_large(), ApiError::too_large_to_store()].contains(error)
}

impl Stream {
    /// A publisher may name a scheduler only to end its schedule.
    pub(super) fn check_cancellation(
        &mut self,
        cx: &mut Context,
        own_subject: &[u8],
        asked: &Directives<'_>,
        ahead: Option<&EarlierDrafts>,
    ) -> Result<(), CommandError> {
        if asked.schedule_next.or(asked.scheduler).is_none() {
            return Ok(());
        }
        let scheduler = asked.ended_schedule().filter(|&it| is_publishable(it) && it != own_subject);
        let scheduler = scheduler.ok_or_else(ApiError::scheduler_invalid)?;
        refuse_if(!self.state.config().allow_msg_schedules, ApiError::schedules_disabled)?;
        let is_other = match ahead.and_then(|ahead| ahead.subjects.get(scheduler)) {
            Some(earlier) => !earlier.is_schedule,
            None => {
                self.last_body(cx, scheduler)?.is_some_and(|(block, _)| Directives::scan(&block).schedule.is_none())
            }
        };
        refuse_if(is_other, ApiError::scheduler_invalid)
    }

    fn last_body(&mut self, cx: &mut Context, subject: &[u8]) -> Result<Option<Body>, Wait> {
        while let Some(found) = self.last_on(subject)? {
            match self.state.store().read(&found, Access::Single)? {
                Some(stored) => return Ok(Some((stored.content.headers.into(), stored.content.payload.into()))),
                None => self.remove_damaged(cx, &found),
            }
        }
        Ok(None)
    }

    #[inline]
    pub(in crate::jetstream::stream) fn next_firing(&self) -> Option<Timestamp> {
        let soonest = if self.cleanup.replans.is_empty() { self.state.schedules().soonest() } else { Some(UNPLANNED) };
        soonest.filter(|_| !self.state.config().sealed)
    }

    /// Fires the schedules that are due, in a slice of their own.
    #[inline]
    pub(in crate::jetstream::stream) fn fire_schedules(&mut self, cx: &mut Context) -> Result<(), Wait> {
        if self.next_firing().is_none_or(|at| at > cx.time_of_day()) {
            return Ok(());
        }
        // The other work of this turn must still show as unfinished.
        let was_spent = self.state.store().is_spent();
        self.state.store().reset_budget();
        let outcome = self.fire_all_due(cx);
        self.state.store().charge(if was_spent { u32::MAX } else { 0 });
        outcome
    }

    fn fire_all_due(&mut self, cx: &mut Context) -> Result<(), Wait> {
        loop {
            self.catch_up(cx)?;
            self.cleanup.replans.finish(&mut self.state, &mut self.ingest.zones, cx.time_of_day())?;
            self.wait_for_output_room(cx)?;
            let has_room = self.state.store().unwritten_bytes() <= UNWRITTEN_BYTES_ENOUGH;
            let Some(due) = self.state.schedules().first_due(cx.time_of_day()).filter(|_| has_room) else {
                return Ok(());
            };
            self.state.store().spend(FIRING_COST)?;
            self.fire_schedule(cx, due)?;
        }
    }

    fn fire_schedule(&mut self, cx: &mut Context, Due { seq, at }: Due) -> Result<(), Wait> {
        let Some(found) = self.state.store().find(seq)? else {
            self.state.forget_absent(seq);
            return Ok(());
        };
        let Some(stored) = self.state.store().read(&found, Access::InOrder)? else {
            self.remove_damaged(cx, &found);
            return Ok(());
        };
        let (scheduler, block) = (stored.content.subject.to_vec(), stored.content.headers.to_vec());
        let (asked, payload) = (Directives::scan(&block), stored.content.payload.to_vec());
        self.state.store().charge(found.entry.content_len() / 2);
        let next = match (pattern_of(self.state.store_mut(), &mut self.ingest.zones, &asked), asked.schedule_target) {
            (Err(CommandError::Wait), _) => return Err(Wait),
            (Err(CommandError::Refused(error)), _) if error == ApiError::schedule_zone_invalid() => {
                self.postpone_firing(seq, cx.time_of_day() + ZONE_RETRY_AFTER, &error);
                return Ok(());
            }
            (Ok(Some(pattern)), Some(_)) if at == UNPLANNED => {
                // A later message that is no firing has stopped it.
                let last = self.last_body(cx, &scheduler)?.unwrap_or_default().0;
                let is_running = last == block || Directives::scan(&last).scheduler.is_some();
                pattern
                    .next(found.entry.time, cx.time_of_day())
                    .filter(|_| is_running)
                    .map(|first| first.max(Timestamp::ZERO))
            }
            (Ok(Some(pattern)), Some(target)) if is_publishable(target) => {
                let sampled = asked.schedule_source.map_or(Ok(None), |source| self.last_body(cx, source))?;
                let (carried, payload) = sampled.as_ref().map_or((&block, &payload), |body| (&body.0, &body.1));
                let next = pattern.next(at, cx.time_of_day()).filter(|_| pattern.repeats());
                let headers = &firing_headers(carried, &scheduler, &asked, next.map(|next| pattern.format(next)));
                return self.store_firing(cx, seq, Content { subject: target, headers, payload, id: 0..0 }, next);
            }
            _ => None,
        };
        self.state.plan_firing(seq, next);
        Ok(())
    }

    fn store_firing(
        &mut self,
        cx: &mut Context,
        schedule: StreamSeq,
        firing: Content<'_>,
        next: Option<Timestamp>,
    ) -> Result<(), Wait> {
        let admitted = self.check_message(cx, firing, Producer::Stream, None).and_then(|checked| {
            let Checked::Draft(draft) = checked else { unreachable!("a firing has no id") };
            self.state.store_mut().admit(cx.now, draft.log_len())?.map_err(ApiError::store_failed)?;
            Ok(draft)
        });
        match admitted {
            Ok(draft) => {
                self.state.store_mut().begin_group();
                self.apply_message(cx, &draft);
                self.state.plan_firing(schedule, next);
                self.state.store_mut().end_group();
            }
            Err(CommandError::Wait) => return Err(Wait),
            Err(CommandError::Refused(error)) if may_pass(&error) => {
                self.postpone_firing(schedule, cx.time_of_day() + RETRY_AFTER, &error)
            }
            Err(CommandError::Refused(error)) => {
                tracing::warn!(
                    "Stream '{}' skips a firing of message {}: {error}",
                    self.state.config().name,
                    schedule.0
                );
                self.state.plan_firing(schedule, next);
            }
        }
        Ok(())
    }

    fn postpone_firing(&mut self, seq: StreamSeq, at: Timestamp, cause: &ApiError) {
        tracing::debug!("Stream '{}' cannot fire message {} for now: {cause}", self.state.config().name, seq.0);
        self.state.change(Change::FiringPostponed(Due { seq, at }));
    }
}
