//! Work that passes between a shard and the other threads of its process, without the shard ever waiting.

use std::time::Instant;

use super::Shard;

/// Tasks that one turn takes a step of.
const STEPS_PER_TURN_MAX: usize = 16;

/// Something for a shard to do, a short step in each turn, until it returns true.
pub type ShardTask = Box<dyn FnMut(&mut Shard, Instant) -> bool + Send>;

/// A computation that is too long for a shard. A connection has at most one at a time, which bounds their number.
pub struct Job {
    pub cost: Cost,
    /// The job is dropped if it has not begun by then.
    pub deadline: Option<Instant>,
    /// Runs on a helper thread. The task goes back to the shard.
    pub run: Box<dyn FnOnce() -> ShardTask + Send>,
}

/// Jobs of one cost never wait for those of another.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Cost {
    /// About a millisecond at most, such as a signature.
    Small,
    /// Tens of milliseconds or more, such as bcrypt.
    Large,
    /// The job may wait for another machine, such as an OCSP responder.
    Waiting,
}

impl Shard {
    /// Each task has a sender that waits for it, or a paused connection, which bounds their number.
    pub fn handle_task(&mut self, task: ShardTask) {
        self.tasks.push_back(task);
    }

    pub fn poll_job(&mut self) -> Option<Job> {
        self.dispatcher.connections.jobs.pop_front()
    }

    #[cold]
    pub(super) fn run_tasks(&mut self, now: Instant) {
        for _ in 0..self.tasks.len().min(STEPS_PER_TURN_MAX) {
            let mut task = self.tasks.pop_front().expect("they were counted");
            self.dispatcher.connections.probe.turn.tasks += 1;
            if !task(self, now) {
                self.tasks.push_back(task);
            }
        }
    }
}
