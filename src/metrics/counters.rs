//! The counts that explain a shard's latency. None ever falls.

use std::ops::{Index, IndexMut};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Counter {
    ReceivedMessages,
    SentMessages,
    Samples,
    AbandonedSamples,
    BusyNs,
    AsleepNs,
    CpuNs,
    Parks,
    WakeupsSent,
    WakeupsReceived,
    Preemptions,
    PageFaults,
    L1Hits,
    L1Misses,
    Invalidations,
    L2Hits,
    L2Misses,
}

impl Counter {
    /// With their names, and what they count.
    pub const ALL: [(Self, &str, &str); 17] = [
        (Self::ReceivedMessages, "received_messages", "Messages from clients"),
        (Self::SentMessages, "sent_messages", "Messages to clients"),
        (Self::Samples, "samples", "Published messages that were sampled"),
        (Self::AbandonedSamples, "abandoned_samples", "Samples that had no room to wait, or whose receiver closed"),
        (Self::BusyNs, "busy_ns", "Time in turns that did something"),
        (Self::AsleepNs, "asleep_ns", "Time asleep"),
        (Self::CpuNs, "cpu_ns", "CPU time of the shard's thread"),
        (Self::Parks, "parks", "Times that the shard went to sleep"),
        (Self::WakeupsSent, "wakeups_sent", "Times that it woke another shard"),
        (Self::WakeupsReceived, "wakeups_received", "Times that another thread woke it"),
        (Self::Preemptions, "preemptions", "Times that the kernel gave its CPU to another task"),
        (Self::PageFaults, "page_faults", "Page faults of the shard's thread"),
        (Self::L1Hits, "l1_hits", "Routes found in the shard's own cache"),
        (Self::L1Misses, "l1_misses", "Routes not found there"),
        (Self::Invalidations, "invalidations", "Cached routes that a change of subscriptions had outdated"),
        (Self::L2Hits, "l2_hits", "Large routes found in the shared cache"),
        (Self::L2Misses, "l2_misses", "Large routes that had to be built"),
    ];
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Counters([u64; Counter::ALL.len()]);

impl Counters {
    pub fn add(&mut self, more: &Self) {
        self.0.iter_mut().zip(more.0).for_each(|(own, more)| *own += more);
    }

    pub fn since(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].saturating_sub(earlier.0[index])))
    }
}

impl Index<Counter> for Counters {
    type Output = u64;

    #[inline(always)]
    fn index(&self, counter: Counter) -> &u64 {
        &self.0[counter as usize]
    }
}

impl IndexMut<Counter> for Counters {
    #[inline(always)]
    fn index_mut(&mut self, counter: Counter) -> &mut u64 {
        &mut self.0[counter as usize]
    }
}
