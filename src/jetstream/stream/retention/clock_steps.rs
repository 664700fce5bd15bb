//! Keeps a step of the time of day from changing any duration.
//!
//! Timers that a restart forgets run on the monotonic clock. What is stored holds times of day, so a step moves those
//! that stand for a duration: ages, TTLs, waits for acks and intervals between firings. A pause, and a schedule by the
//! calendar, keep their time of day.

use std::collections::VecDeque;

use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, Timestamp};
use crate::jetstream::api::message::directives::Directives;
use crate::jetstream::stream::error::CommandError;
use crate::jetstream::stream::ingest::Zones;
use crate::jetstream::stream::ingest::schedules::pattern_of;
use crate::jetstream::stream::state::{ClockStep, StreamState, UNPLANNED};
use crate::store::{Access, Wait};

/// The steps of the clock that the schedules have yet to follow, each with the next schedule to look at.
#[derive(Default)]
pub struct Replans(VecDeque<(ClockStep, StreamSeq)>);

impl Replans {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn push(&mut self, step: ClockStep) {
        self.0.push_back((step, StreamSeq::NONE));
    }

    /// Gives the schedules from before each step their next firing again. None may fire before that.
    #[cold]
    pub fn finish(&mut self, state: &mut StreamState, zones: &mut Zones, now: Timestamp) -> Result<(), Wait> {
        while let Some((step, from)) = self.0.front_mut() {
            match state.schedules().first_from(*from).filter(|&seq| seq <= step.last_seq) {
                Some(seq) => {
                    replan(state, zones, seq, step.size, now)?;
                    *from = seq.next();
                }
                None => _ = self.0.pop_front(),
            }
        }
        Ok(())
    }
}

/// A schedule that cannot be read is dealt with when it is due.
fn replan(state: &mut StreamState, zones: &mut Zones, seq: StreamSeq, step: Nanos, now: Timestamp) -> Result<(), Wait> {
    state.store().spend(0)?;
    let Some(at) = state.schedules().get(seq).filter(|&at| at != UNPLANNED) else { return Ok(()) };
    let Some(found) = state.store().find(seq)? else { return Ok(()) };
    let Some(stored) = state.store().read(&found, Access::InOrder)? else { return Ok(()) };
    let block = stored.content.headers.to_vec();
    match pattern_of(state.store_mut(), zones, &Directives::scan(&block)) {
        Err(CommandError::Wait) => return Err(Wait),
        Ok(Some(pattern)) => state.plan_firing(seq, Some(pattern.after_clock_step(at, step, now))),
        Ok(None) | Err(CommandError::Refused(_)) => {}
    }
    Ok(())
}
