//! Tells the debug log of turns that take a shard's CPU for long. Reading that clock is a system call, so nothing is
//! measured unless the log would show it.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tracing::{Level, debug, enabled};

use crate::ids::ShardId;

const LONG_TURN: Duration = Duration::from_millis(1);

/// It holds the thread's CPU time at the start of the turn.
pub struct TurnMeter(Option<Duration>);

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

impl TurnMeter {
    pub fn new() -> Self {
        Self(enabled!(Level::DEBUG).then(cpu_time))
    }

    #[inline]
    pub fn start_turn(&mut self, shard: ShardId) {
        if let Some(started) = &mut self.0 {
            let now = cpu_time();
            let spent = now - std::mem::replace(started, now);
            if spent > LONG_TURN {
                debug!("Shard {} spent {} µs of CPU on one turn", shard.0, spent.as_micros());
            }
        }
    }
}
