//! Work that crosses between a shard and the other threads of its process, without the shard ever waiting.

use std::time::Instant;

use super::Shard;

/// Errands that one turn takes a step of.
const STEPS_PER_TURN_MAX: usize = 16;

/// Something for a shard to do, a short step in each turn, until it returns true.
pub type Errand = Box<dyn FnMut(&mut Shard, Instant) -> bool + Send>;

/// A computation that is too long for a shard. A connection has at most one at a time, which bounds their number.
pub struct Job {
    pub cost: Cost,
    /// It is dropped if it has not begun by then.
    pub deadline: Option<Instant>,
    /// Runs on a helper thread. The errand goes back to the shard.
    pub run: Box<dyn FnOnce() -> Errand + Send>,
}

/// Jobs of one cost never wait for those of another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cost {
    /// About a millisecond at most, such as a signature.
    Small,
    /// Tens of milliseconds or more, such as bcrypt.
    Large,
    /// It may wait for another machine, such as an OCSP responder.
    Waiting,
}

impl Shard {
    /// Each errand has a sender that waits for it, or a paused connection, which bounds their number.
    pub fn handle_errand(&mut self, errand: Errand) {
        self.errands.push_back(errand);
    }

    pub fn poll_job(&mut self) -> Option<Job> {
        self.dispatcher.clients.jobs.pop_front()
    }

    #[cold]
    pub(super) fn run_errands(&mut self, now: Instant) {
        for _ in 0..self.errands.len().min(STEPS_PER_TURN_MAX) {
            let mut errand = self.errands.pop_front().expect("they were counted");
            self.dispatcher.clients.probe.turn.errands += 1;
            if !errand(self, now) {
                self.errands.push_back(errand);
            }
        }
    }
}
