//! Keeps a step of the time of day from changing any duration.
//!
//! Timers that a restart forgets run on the monotonic clock. What is stored holds times of day, so a step moves those
//! that stand for a duration: ages, TTLs, waits for acks and intervals between firings. A pause, and a schedule by the
//! calendar, keep their time of day.

use crate::base::ids::StreamSeq;
use crate::base::time::Nanos;
use crate::base::time::Timestamp;
use crate::jetstream::api::message::directives::Directives;
use crate::jetstream::context::Context;
use crate::jetstream::stream::Stream;
use crate::jetstream::stream::error::CommandError;
use crate::jetstream::stream::state::{Change, ClockStep, UNPLANNED};
use crate::store::{Access, Condition, Wait};

impl Stream {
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
            self.cleanup.replans.push_back((step, StreamSeq::NONE));
        }
        self.state.consumers_mut().handle_clock_step(cx.clock(), size);
    }

    /// Gives the schedules from before each step their next firing again. None may fire before that.
    #[cold]
    pub(in crate::jetstream::stream) fn replan_schedules(&mut self, cx: &Context) -> Result<(), Wait> {
        while let Some(&(step, from)) = self.cleanup.replans.front() {
            match self.state.schedules().first_from(from).filter(|&seq| seq <= step.last_seq) {
                Some(seq) => {
                    self.replan_schedule(cx, seq, step.size)?;
                    self.cleanup.replans[0].1 = seq.next();
                }
                None => _ = self.cleanup.replans.pop_front(),
            }
        }
        Ok(())
    }

    /// A message that cannot be read is dealt with when it is due.
    fn replan_schedule(&mut self, cx: &Context, seq: StreamSeq, step: Nanos) -> Result<(), Wait> {
        self.state.store().spend(0)?;
        let Some(at) = self.state.schedules().get(seq).filter(|&at| at != UNPLANNED) else { return Ok(()) };
        let Some(found) = self.state.store().find(seq)? else { return Ok(()) };
        let Some(stored) = self.state.store().read(&found, Access::InOrder)? else { return Ok(()) };
        let block = stored.content.headers.to_vec();
        match self.pattern_of(&Directives::scan(&block)) {
            Err(CommandError::Wait) => return Err(Wait),
            Ok(Some(pattern)) => self.plan_firing(seq, Some(pattern.after_clock_step(at, step, cx.time_of_day()))),
            Ok(None) | Err(CommandError::Refused(_)) => {}
        }
        Ok(())
    }
}
