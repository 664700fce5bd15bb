//! Sampled messages, as `/latencyz/samples` gives them. A message's stages add up to its time in the broker exactly.
//!
//! Times are nanoseconds of `CLOCK_MONOTONIC`, so a client on the same host can compare them with its own.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// Where a message can spend time, in the order that it first gets there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Stage {
    /// From the kernel's receive timestamp to the turn that read it, or to the read if it came during that turn.
    Socket,
    /// Read, and held while its publisher was paused.
    Paused,
    /// From the start of its turn until it was parsed: the read, and whatever came before it in that turn.
    Parse,
    /// Finding its recipients, and copying it to them.
    Route,
    /// On its way to another shard.
    Ring,
    /// In a stream's inbox.
    Stream,
    /// Its answer or its delivery waited for a stream's commit.
    Sync,
    /// Committed, until a consumer first delivered it.
    Consumer,
    /// In its receiver's output, until the sends that took its last byte began.
    Output,
    /// From then until the send returned.
    Send,
}

impl Stage {
    pub const ALL: [Self; 10] = [
        Self::Socket,
        Self::Paused,
        Self::Parse,
        Self::Route,
        Self::Ring,
        Self::Stream,
        Self::Sync,
        Self::Consumer,
        Self::Output,
        Self::Send,
    ];

    pub fn name(self) -> &'static str {
        ["socket", "paused", "parse", "route", "ring", "stream", "sync", "consumer", "output", "send"][self as usize]
    }
}

/// One message's way to one of its receivers.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SampledMessage {
    /// The publisher's `client_id` in `INFO`.
    pub cid: u64,
    /// 1 for the first `PUB` or `HPUB` on that connection.
    pub ordinal: u64,
    pub receiver_cid: u64,
    /// The receiver got a stream's answer to the message, such as its ack, and not the message.
    pub is_answer: bool,
    /// The publisher's.
    pub from_shard: u8,
    /// The receiver's.
    pub shard: u8,
    /// Of its headers and payload.
    pub bytes: u32,
    /// How many subscriptions on the receiver's shard got it.
    pub recipients: u32,
    /// How many messages it stands for.
    pub weight: u32,
    /// When its first stage began.
    pub start_ns: u64,
    pub total_ns: u64,
    /// Only those that it went through. Without `socket`, the kernel gave no timestamp.
    pub stages_ns: BTreeMap<Stage, u64>,
}

/// A part of one shard's log, oldest first.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SamplePage {
    pub shard: u8,
    /// How many shards there are.
    pub shards: usize,
    /// `off`, `auto`, or N for one message in N.
    pub sampling: String,
    pub now_ns: u64,
    /// The `cursor` that asks for what follows.
    pub next: u64,
    /// The cursor of the next message to be logged. The page is the last for now if `next` equals it.
    pub end: u64,
    /// Messages after the given cursor that had already left the log.
    pub missed: u64,
    /// Samples that this shard has given up since it started: too many were under way, or their receiver closed.
    pub abandoned: u64,
    pub messages: Vec<SampledMessage>,
}
