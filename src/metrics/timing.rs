//! What travels with a sampled message. Each stage begins where the last ended, so they add up to the whole.

use super::{SampledMessage, Stage};
use crate::base::ids::{ClientId, ShardId};

/// A published message, as its client can name it too.
#[derive(Debug, Clone, Copy, Default)]
pub struct Identity {
    pub cid: u64,
    pub ordinal: u64,
    pub shard: u8,
    pub bytes: u32,
}

/// What a stream says of a sampled message's time in it. The rest of that time was the wait for a commit.
#[derive(Debug, Clone, Copy, Default)]
pub struct StreamWaits {
    pub inbox_ns: u64,
    /// Present for a consumer's delivery of the message, and absent for the stream's answer to it.
    pub consumer_ns: Option<u64>,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Timing {
    identity: Identity,
    /// How many messages it stands for.
    pub weight: u32,
    /// Whether it has a reply subject, on which a stream may answer it.
    pub has_reply: bool,
    pub is_answer: bool,
    pub recipients: u32,
    receiver_cid: u64,
    start_ns: u64,
    end_ns: u64,
    stages_ns: [u64; Stage::ALL.len()],
    /// A bit for each stage that it has been through.
    visited: u16,
}

impl Timing {
    pub fn new(identity: Identity, weight: u32, start_ns: u64) -> Self {
        Self { identity, weight, start_ns, end_ns: start_ns, ..Self::default() }
    }

    /// Charges the time up to `at_ns` to the stage, and returns it. A moment that has passed adds nothing.
    #[inline]
    pub fn lap(&mut self, stage: Stage, at_ns: u64) -> u64 {
        let spent_ns = at_ns.saturating_sub(self.end_ns);
        self.end_ns += spent_ns;
        self.stages_ns[stage as usize] += spent_ns;
        self.visited |= 1 << stage as u16;
        spent_ns
    }

    pub fn has_visited(&self, stage: Stage) -> bool {
        self.visited >> stage as u16 & 1 != 0
    }

    pub fn end_ns(&self) -> u64 {
        self.end_ns
    }

    pub fn total_ns(&self) -> u64 {
        self.end_ns - self.start_ns
    }

    pub fn set_receiver(&mut self, client: ClientId) {
        self.receiver_cid = client.0;
    }

    /// `shard` is the one that sent it.
    pub fn report(&self, shard: ShardId) -> SampledMessage {
        let Identity { cid, ordinal, shard: from_shard, bytes } = self.identity;
        let visited = Stage::ALL.into_iter().filter(|&stage| self.has_visited(stage));
        SampledMessage {
            cid,
            ordinal,
            receiver_cid: self.receiver_cid,
            is_answer: self.is_answer,
            from_shard,
            shard: shard.0,
            bytes,
            recipients: self.recipients,
            weight: self.weight,
            start_ns: self.start_ns,
            total_ns: self.total_ns(),
            stages_ns: visited.map(|stage| (stage, self.stages_ns[stage as usize])).collect(),
        }
    }
}
