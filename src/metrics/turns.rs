//! What is known of one turn of a shard.

use std::fmt;

use serde::Serialize;

/// What a turn did.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct TurnWork {
    pub reads: u32,
    /// Published by its clients.
    pub messages: u32,
    pub trie_walks: u32,
    pub subscription_changes: u32,
    pub new_connections: u32,
    /// From other shards.
    pub batches: u32,
    pub timers: u32,
    /// Steps of surveys, reloads and logins.
    pub tasks: u32,
    pub stream_slices: u32,
    pub sends: u32,
    pub read_bytes: u64,
    pub sent_bytes: u64,
    /// The client whose read caused the most work; 0 if there is none.
    pub busiest_cid: u64,
}

/// The parts of a turn, which add up to its length.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Phases {
    /// Reading sockets, and parsing and dispatching what they had.
    pub receive: u64,
    /// Rings, paused connections, timers, tasks, streams and encryption.
    pub advance: u64,
    pub send: u64,
    /// All of a turn that found nothing to do.
    pub poll: u64,
}

impl Phases {
    pub fn named(&self) -> [(&'static str, u64); 4] {
        [("receive", self.receive), ("advance", self.advance), ("send", self.send), ("poll", self.poll)]
    }

    pub fn longest(&self) -> &'static str {
        self.named().into_iter().max_by_key(|&(_, ns)| ns).map_or("", |(name, _)| name)
    }
}

/// What the kernel has counted for a thread, or the difference of two such readings.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct ThreadUsage {
    pub cpu_ns: u64,
    /// It blocked, or was stopped.
    pub voluntary_switches: u64,
    /// Another task was given its CPU.
    pub involuntary_switches: u64,
    pub minor_faults: u64,
    pub major_faults: u64,
}

impl ThreadUsage {
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            cpu_ns: self.cpu_ns.saturating_sub(earlier.cpu_ns),
            voluntary_switches: self.voluntary_switches.saturating_sub(earlier.voluntary_switches),
            involuntary_switches: self.involuntary_switches.saturating_sub(earlier.involuntary_switches),
            minor_faults: self.minor_faults.saturating_sub(earlier.minor_faults),
            major_faults: self.major_faults.saturating_sub(earlier.major_faults),
        }
    }

    pub fn faults(&self) -> u64 {
        self.minor_faults + self.major_faults
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct SlowTurn {
    pub start_ns: u64,
    pub wall_ns: u64,
    #[serde(flatten)]
    pub usage: ThreadUsage,
    pub phases_ns: Phases,
    pub work: TurnWork,
}

impl SlowTurn {
    pub fn off_cpu_ns(&self) -> u64 {
        self.wall_ns.saturating_sub(self.usage.cpu_ns)
    }
}

/// For the log: the counts that are not zero.
impl fmt::Display for TurnWork {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts: [(&str, u64); 13] = [
            ("reads", self.reads.into()),
            ("read_bytes", self.read_bytes),
            ("messages", self.messages.into()),
            ("busiest_cid", self.busiest_cid),
            ("trie_walks", self.trie_walks.into()),
            ("subscription_changes", self.subscription_changes.into()),
            ("new_connections", self.new_connections.into()),
            ("batches", self.batches.into()),
            ("timers", self.timers.into()),
            ("errands", self.tasks.into()),
            ("stream_slices", self.stream_slices.into()),
            ("sends", self.sends.into()),
            ("sent_bytes", self.sent_bytes),
        ];
        counts.iter().filter(|(_, count)| *count > 0).try_for_each(|(name, count)| write!(f, " {name}={count}"))
    }
}
