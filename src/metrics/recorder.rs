//! The flight recorder: the slowest few of each second, for the last minute. An old stall never hides a new one.

use std::collections::VecDeque;

use super::{SlowTurn, Timing};

const SECOND_NS: u64 = 1_000_000_000;
const SECONDS: usize = 60;
const KEPT_PER_SECOND: usize = 8;

pub trait Timed: Copy {
    fn end_ns(&self) -> u64;
    fn length_ns(&self) -> u64;
}

impl Timed for Timing {
    fn end_ns(&self) -> u64 {
        self.end_ns()
    }

    fn length_ns(&self) -> u64 {
        self.total_ns()
    }
}

impl Timed for SlowTurn {
    fn end_ns(&self) -> u64 {
        self.start_ns + self.wall_ns
    }

    fn length_ns(&self) -> u64 {
        self.wall_ns
    }
}

pub struct Recorder<T> {
    /// By the second in which they ended. It never grows beyond its first capacity.
    kept: VecDeque<T>,
    /// When the newest second ends, and how many at the back of `kept` are its own.
    second_ends_ns: u64,
    second_len: usize,
    /// What it takes to displace one of those.
    bar_ns: u64,
}

impl<T: Timed> Recorder<T> {
    pub fn new() -> Self {
        Self { kept: VecDeque::with_capacity(SECONDS * KEPT_PER_SECOND), second_ends_ns: 0, second_len: 0, bar_ns: 0 }
    }

    #[inline]
    pub fn would_keep(&self, end_ns: u64, length_ns: u64) -> bool {
        length_ns >= self.bar_ns || end_ns >= self.second_ends_ns
    }

    #[inline]
    pub fn offer(&mut self, entry: &T) {
        if self.would_keep(entry.end_ns(), entry.length_ns()) {
            self.keep(entry);
        }
    }

    fn keep(&mut self, entry: &T) {
        if entry.end_ns() >= self.second_ends_ns {
            (self.second_ends_ns, self.second_len, self.bar_ns) = ((entry.end_ns() / SECOND_NS + 1) * SECOND_NS, 0, 0);
        }
        if self.second_len == KEPT_PER_SECOND {
            *self.quickest() = *entry;
        } else {
            if self.kept.len() == SECONDS * KEPT_PER_SECOND {
                self.kept.pop_front();
            }
            self.kept.push_back(*entry);
            self.second_len += 1;
        }
        if self.second_len == KEPT_PER_SECOND {
            self.bar_ns = self.quickest().length_ns() + 1;
        }
    }

    fn quickest(&mut self) -> &mut T {
        self.kept.iter_mut().rev().take(self.second_len).min_by_key(|it| it.length_ns()).expect("the second is full")
    }

    /// Those of the last minute that ended at `since_ns` or later.
    pub fn recent(&self, now_ns: u64, since_ns: u64) -> Vec<T> {
        let since_ns = since_ns.max(now_ns.saturating_sub(SECONDS as u64 * SECOND_NS));
        self.kept.iter().filter(|it| it.end_ns() >= since_ns).copied().collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Timed for (u64, u64) {
        fn end_ns(&self) -> u64 {
            self.0
        }

        fn length_ns(&self) -> u64 {
            self.1
        }
    }

    #[test]
    fn each_second_keeps_its_slowest_for_a_minute() {
        let (mut recorder, mut lengths) = (Recorder::new(), (0..100).collect::<Vec<u64>>());
        let capacity = recorder.kept.capacity();
        for second in 0..100 {
            fastrand::Rng::with_seed(second).shuffle(&mut lengths);
            lengths.iter().for_each(|length| recorder.offer(&(second * SECOND_NS, length + 1000 * (99 - second))));
        }
        let mut last = recorder.recent(99 * SECOND_NS, 99 * SECOND_NS);
        last.sort_unstable();
        assert_eq!(last, (92..100).map(|length| (99 * SECOND_NS, length)).collect::<Vec<_>>());
        let counts = [100, 159, 160].map(|second| recorder.recent(second * SECOND_NS, 0).len());
        assert_eq!((counts, recorder.kept.capacity()), ([480, 8, 0], capacity));
    }
}
