//! Everything that the shards have measured since they started, and what that was when readers last asked.
//!
//! Nothing is ever reset, so readers cannot disturb each other: an interval is the present less a remembered reading.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use crate::driver::{Remote, stopwatch};
use crate::metrics::{Counters, Distributions, Histograms};

/// Readings that cursors name. Beyond either limit the oldest goes, but first one whose cursor has been used.
const MARKS_MAX: usize = 256;
const MARK_BYTES_MAX: usize = 64 << 20;
/// A used cursor is kept only in case its reader asks again.
const USED_MARKS_MAX: usize = 16;

#[derive(Clone, Default)]
pub struct Figures {
    pub counters: Counters,
    pub distributions: Distributions,
}

#[derive(Clone)]
pub struct Reading {
    pub at_ns: u64,
    pub shards: Vec<Figures>,
}

impl Reading {
    pub fn since(&self, earlier: &Self) -> Vec<Figures> {
        let since = |(now, then): (&Figures, &Figures)| Figures {
            counters: now.counters.since(&then.counters),
            distributions: now.distributions.since(&then.distributions),
        };
        self.shards.iter().zip(&earlier.shards).map(since).collect()
    }
}

pub struct LatencyHistory {
    /// A reading of nothing.
    pub start: Arc<Reading>,
    present: Mutex<Reading>,
    marks: Mutex<Marks>,
}

struct Mark {
    cursor: String,
    reading: Arc<Reading>,
    bytes: usize,
    is_used: bool,
}

/// Oldest first.
#[derive(Default)]
struct Marks(VecDeque<Mark>);

impl LatencyHistory {
    pub fn new(shards: usize, started_ns: u64) -> Self {
        let start = Reading { at_ns: started_ns, shards: vec![Figures::default(); shards] };
        Self { present: Mutex::new(start.clone()), start: Arc::new(start), marks: Mutex::default() }
    }

    pub fn read(&self, remote: &Remote) -> Reading {
        // Held throughout, so that no reading is older than one that was returned before it.
        let mut present = self.present.lock().expect("a panic aborts");
        let taken = remote.ask(|id| {
            let mut histograms = Some(Histograms::new());
            move |shard, _| histograms.take().map(|mut it| (id, shard.take_histograms(&mut it), it))
        });
        present.at_ns = stopwatch().now_ns();
        for (id, counters, histograms) in taken {
            present.shards[id.index()].counters = counters;
            present.shards[id.index()].distributions.absorb(&histograms);
        }
        present.clone()
    }

    /// Returns the cursor that recalls it. That is random, so that one from before a restart recalls nothing.
    pub fn remember(&self, reading: Reading) -> String {
        let cursor = format!("{:016x}", fastrand::u64(..));
        let bytes = reading.shards.iter().map(|shard| shard.distributions.bytes()).sum();
        let Marks(marks) = &mut *self.marks.lock().expect("a panic aborts");
        while marks.len() >= MARKS_MAX
            || !marks.is_empty() && marks.iter().map(|mark| mark.bytes).sum::<usize>() + bytes > MARK_BYTES_MAX
            || marks.iter().filter(|mark| mark.is_used).count() > USED_MARKS_MAX
        {
            marks.remove(marks.iter().position(|mark| mark.is_used).unwrap_or(0));
        }
        marks.push_back(Mark { cursor: cursor.clone(), reading: Arc::new(reading), bytes, is_used: false });
        cursor
    }

    pub fn recall(&self, cursor: &str) -> Option<Arc<Reading>> {
        let Marks(marks) = &mut *self.marks.lock().expect("a panic aborts");
        let mut mark = marks.remove(marks.iter().position(|mark| mark.cursor == cursor)?)?;
        mark.is_used = true;
        marks.push_back(mark);
        marks.back().map(|mark| Arc::clone(&mark.reading))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quick_reader_does_not_push_out_a_slow_ones_cursor() {
        let latency_history = LatencyHistory::new(1, 0);
        let remember = |at_ns| latency_history.remember(Reading { at_ns, shards: Vec::new() });
        let (slow, mut quick) = (remember(7), remember(0));
        for at_ns in 0..1000 {
            assert_eq!(latency_history.recall(&quick).unwrap().at_ns, at_ns);
            quick = remember(at_ns + 1);
        }
        assert_eq!(latency_history.recall(&slow).unwrap().at_ns, 7);
        (0..MARKS_MAX).for_each(|_| _ = remember(0));
        assert!(latency_history.recall(&quick).is_none());
    }
}
