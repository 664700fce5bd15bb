//! Which of a stream's consumers need attention: to send, to be logged, or for a timer. Every operation takes constant or
//! logarithmic time, so a turn's cost follows the consumers that are active.

use std::collections::{BTreeSet, VecDeque};

use super::ConsumerId;
use crate::base::time::SteadyTime;

#[derive(Clone, Copy, Default)]
struct Flags {
    is_awake: bool,
    is_stalled: bool,
    is_dirty: bool,
    /// The consumer's entry in the timers, which is at or before its deadline.
    timer: Option<SteadyTime>,
}

/// An entry of a list counts only while the consumer's flag is set, so a removal leaves the lists alone.
#[derive(Default)]
pub struct Schedule {
    /// Each consumer's flags, by its id.
    flags: Vec<Flags>,
    /// The consumers that may have something to send.
    awake: VecDeque<ConsumerId>,
    /// The consumers that wait for the disk, or for a reader to catch up.
    stalled: Vec<ConsumerId>,
    /// The consumers whose progress the log lacks.
    dirty: Vec<ConsumerId>,
    timers: BTreeSet<(SteadyTime, ConsumerId)>,
}

impl Schedule {
    pub fn insert(&mut self, id: ConsumerId) {
        if self.flags.len() <= id.index() {
            self.flags.resize(id.index() + 1, Flags::default());
        }
    }

    pub fn remove(&mut self, id: ConsumerId) {
        if let Some(at) = std::mem::take(&mut self.flags[id.index()]).timer {
            self.timers.remove(&(at, id));
        }
    }

    /// A stalled consumer stays asleep until [`Schedule::wake_stalled`].
    #[inline]
    pub fn wake(&mut self, id: ConsumerId) {
        let flags = &mut self.flags[id.index()];
        if !flags.is_stalled && !std::mem::replace(&mut flags.is_awake, true) {
            self.awake.push_back(id);
        }
    }

    pub fn has_awake(&self) -> bool {
        !self.awake.is_empty()
    }

    pub fn poll_awake(&mut self) -> Option<ConsumerId> {
        std::iter::from_fn(|| self.awake.pop_front()).find(|id| std::mem::take(&mut self.flags[id.index()].is_awake))
    }

    pub fn stall(&mut self, id: ConsumerId) {
        if !std::mem::replace(&mut self.flags[id.index()].is_stalled, true) {
            self.stalled.push(id);
        }
    }

    /// Ends every stall, and wakes the consumers among those that have work.
    pub fn wake_stalled(&mut self, has_work: impl Fn(ConsumerId) -> bool) {
        for index in 0..self.stalled.len() {
            let id = self.stalled[index];
            if std::mem::take(&mut self.flags[id.index()].is_stalled) && has_work(id) {
                self.wake(id);
            }
        }
        self.stalled.clear();
    }

    #[inline]
    pub fn mark_dirty(&mut self, id: ConsumerId) {
        if !std::mem::replace(&mut self.flags[id.index()].is_dirty, true) {
            self.dirty.push(id);
        }
    }

    pub fn has_dirty(&self) -> bool {
        !self.dirty.is_empty()
    }

    pub fn poll_dirty(&mut self) -> Option<ConsumerId> {
        std::iter::from_fn(|| self.dirty.pop()).find(|id| std::mem::take(&mut self.flags[id.index()].is_dirty))
    }

    /// Makes the consumer's timer fire no later than `at`.
    pub fn set_timer(&mut self, id: ConsumerId, at: SteadyTime) {
        let timer = &mut self.flags[id.index()].timer;
        if timer.is_none_or(|set| at < set) {
            if let Some(later) = timer.replace(at) {
                self.timers.remove(&(later, id));
            }
            self.timers.insert((at, id));
        }
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        self.timers.first().map(|&(at, _)| at)
    }

    pub fn poll_timer(&mut self, now: SteadyTime) -> Option<ConsumerId> {
        self.deadline().filter(|&at| at <= now)?;
        let (_, id) = self.timers.pop_first()?;
        self.flags[id.index()].timer = None;
        Some(id)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const A: ConsumerId = ConsumerId(0);
    const B: ConsumerId = ConsumerId(1);

    fn of_two() -> Schedule {
        let mut schedule = Schedule::default();
        schedule.insert(A);
        schedule.insert(B);
        schedule
    }

    #[test]
    fn consumers_are_served_once_each_in_the_order_in_which_they_woke() {
        let mut schedule = of_two();
        [B, A, B].into_iter().for_each(|id| schedule.wake(id));
        assert_eq!([(); 3].map(|()| schedule.poll_awake()), [Some(B), Some(A), None]);
    }

    #[test]
    fn a_stalled_consumer_wakes_only_when_the_stall_ends_and_it_has_work() {
        let mut schedule = of_two();
        schedule.stall(A);
        schedule.stall(B);
        schedule.wake(A);
        assert_eq!(schedule.poll_awake(), None);
        schedule.wake_stalled(|id| id == B);
        assert_eq!([(); 2].map(|()| schedule.poll_awake()), [Some(B), None]);
    }

    #[test]
    fn a_timer_only_moves_earlier_and_fires_once() {
        let mut schedule = of_two();
        [20, 10, 30].into_iter().for_each(|at| schedule.set_timer(A, SteadyTime(at)));
        assert_eq!([9, 10, 99].map(|now| schedule.poll_timer(SteadyTime(now))), [None, Some(A), None]);
    }

    #[test]
    fn a_consumer_that_reuses_an_id_inherits_nothing() {
        let mut schedule = of_two();
        schedule.wake(A);
        schedule.mark_dirty(A);
        schedule.set_timer(A, SteadyTime(1));
        schedule.remove(A);
        schedule.insert(A);
        assert_eq!((schedule.poll_awake(), schedule.poll_dirty(), schedule.deadline()), (None, None, None));
    }
}
