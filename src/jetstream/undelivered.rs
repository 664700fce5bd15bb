//! The timings of a stream's sampled messages, from when they are stored until a consumer first delivers them.
//!
//! A timing is dropped after `KEPT_FOR`. While `SAMPLES_MAX` wait, no more are taken: the oldest are the next to be
//! delivered, so a backlog still shows. Nothing else depends on any of them.

use std::collections::VecDeque;

use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SteadyTime};
use crate::metrics::{StreamWaits, Timing};
use crate::store::CommitId;

const SAMPLES_MAX: usize = 4096;
/// A stream whose consumers have caught up keeps no more room than this.
const SPARE_MAX: usize = 256;
const KEPT_FOR: Nanos = Nanos::from_millis(60_000);

/// A sampled message that a stream has just stored.
pub struct StoredSample {
    pub seq: StreamSeq,
    /// The commit that its delivery must wait for.
    pub commit: CommitId,
    pub timing: Timing,
    pub inbox_ns: u64,
}

#[derive(Default)]
pub struct Undelivered {
    /// In the order of their sequences, each with when its commit was done.
    samples: VecDeque<(StoredSample, Option<SteadyTime>)>,
}

impl Undelivered {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.samples.is_empty()
    }

    pub fn push(&mut self, sample: StoredSample) {
        if self.samples.len() < SAMPLES_MAX {
            self.samples.push_back((sample, None));
        }
    }

    /// From now on, the messages of commits up to this one wait only for a consumer.
    pub fn handle_commit(&mut self, now: SteadyTime, committed: CommitId) {
        let first_open = self.samples.partition_point(|(_, committed_at)| committed_at.is_some());
        let done = self.samples.range_mut(first_open..).take_while(|(sample, _)| sample.commit <= committed);
        done.for_each(|(_, committed_at)| *committed_at = Some(now));
        let expired = self.samples.partition_point(|(_, at)| at.is_some_and(|at| at + KEPT_FOR < now));
        self.samples.drain(..expired);
        self.trim();
    }

    /// The timing of a message that is being delivered, if it has one.
    pub fn take(&mut self, now: SteadyTime, seq: StreamSeq) -> Option<(Timing, StreamWaits)> {
        let index = self.samples.binary_search_by_key(&seq, |(sample, _)| sample.seq).ok()?;
        let (StoredSample { timing, inbox_ns, .. }, committed_at) = self.samples.remove(index)?;
        self.trim();
        // A consumer that takes a message before its commit is done has added nothing to its time.
        let waited = committed_at.map_or(Nanos::ZERO, |at| now - at);
        (waited <= KEPT_FOR).then_some((timing, StreamWaits { inbox_ns, consumer_ns: Some(waited.0 as u64) }))
    }

    fn trim(&mut self) {
        if self.samples.is_empty() {
            self.samples.shrink_to(SPARE_MAX);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn at(millis: i64) -> SteadyTime {
        SteadyTime::ZERO + Nanos::from_millis(millis)
    }

    fn store(undelivered: &mut Undelivered, seq: u64) {
        let (commit, timing) = (CommitId::default(), Timing::default());
        undelivered.push(StoredSample { seq: StreamSeq(seq), commit, timing, inbox_ns: 0 });
    }

    #[test]
    fn a_message_waits_for_its_consumer_from_its_commit_until_its_first_delivery() {
        let mut undelivered = Undelivered::default();
        for (seq, committed_at) in [(1, 1), (2, 4)] {
            store(&mut undelivered, seq);
            undelivered.handle_commit(at(committed_at), CommitId::default());
        }
        store(&mut undelivered, 3);
        let waits = [2, 1, 3, 1].map(|seq| undelivered.take(at(9), StreamSeq(seq)).and_then(|(_, it)| it.consumer_ns));
        assert_eq!(waits, [Some(5_000_000), Some(8_000_000), Some(0), None]);
    }

    #[test]
    fn what_no_consumer_takes_is_limited_in_number_and_in_time() {
        let mut undelivered = Undelivered::default();
        (1..=SAMPLES_MAX as u64 + 1).for_each(|seq| store(&mut undelivered, seq));
        undelivered.handle_commit(at(0), CommitId::default());
        let taken = [(0, 1), (0, SAMPLES_MAX as u64 + 1), (60_001, 2)];
        assert_eq!(taken.map(|(now, seq)| undelivered.take(at(now), StreamSeq(seq)).is_some()), [true, false, false]);
        undelivered.handle_commit(at(60_001), CommitId::default());
        assert!(undelivered.is_empty() && undelivered.samples.capacity() <= SPARE_MAX);
    }
}
