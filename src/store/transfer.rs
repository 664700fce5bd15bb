//! Helpers for code that fills or copies a whole store. They run work on another thread, or the store's requests on the
//! caller's.

use std::ops::Range;
use std::sync::{Arc, Mutex};

use super::JobResult;
use super::{Condition, Disk, Request, Store};
use crate::base::time::{SteadyTime, Timestamp};

/// Receives the result of [`Store::delegate`]. A completion wakes the store's owner when it is ready.
pub struct Delegated<T>(Arc<Mutex<Option<T>>>);

impl<T> Delegated<T> {
    pub fn take(&self) -> Option<T> {
        self.0.lock().expect("a panic aborts").take()
    }
}

impl Store {
    /// The range of times that are accepted from outside: 1970 to 2116, so that their sums and differences cannot
    /// overflow.
    pub const LOADED_TIMES: Range<Timestamp> = Timestamp::ZERO..Timestamp(i64::MAX / 2);

    /// Runs a few milliseconds of work on a thread that may block. The store's files are not destroyed until it has
    /// finished.
    pub fn delegate<T: Send + 'static>(&mut self, work: impl FnOnce(&dyn Disk) -> T + Send + 'static) -> Delegated<T> {
        let result = Arc::new(Mutex::new(None));
        let slot = Arc::clone(&result);
        self.requests.push(Request::Job(Box::new(move |disk| {
            let value = work(disk);
            *slot.lock().expect("a panic aborts") = Some(value);
            JobResult::Nothing
        })));
        Delegated(result)
    }

    /// Frees something large on another thread.
    pub fn discard(&mut self, garbage: impl Send + 'static) {
        self.requests.discard(garbage);
    }

    /// Carries out the store's requests on this thread, as a driver would. Returns whether there were any.
    pub fn run_requests(&mut self, disk: &dyn Disk, now: SteadyTime) -> bool {
        let mut has_run = false;
        while let Some(request) = self.poll_request() {
            request.run(disk).into_iter().for_each(|completion| self.handle_completion(now, completion));
            has_run = true;
        }
        has_run
    }

    /// Carries out the reads that a `Wait` was for, and starts no other work. Returns whether there were any.
    pub fn run_reads(&mut self, disk: &dyn Disk, now: SteadyTime, cache_bytes_max: usize) -> bool {
        self.start_fetches(now);
        self.trim_cache(cache_bytes_max);
        self.run_requests(disk, now)
    }

    /// Removes the store and its files on this thread. Returns whether that succeeded.
    pub fn destroy_now(&mut self, disk: &dyn Disk) -> bool {
        self.destroy();
        while self.condition == Condition::Destroying {
            self.advance(SteadyTime::ZERO);
            self.run_requests(disk, SteadyTime::ZERO);
        }
        self.condition == Condition::Destroyed
    }
}
