//! How the trie names a stream. A stream subscribes as a client does, under ids that no client can have.

use crate::base::ids::{AccountId, ConnAddr, ConnId, ShardId, SubId};
use crate::sublist::Target;

/// A stream's place among the broker's. A later stream may reuse it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct StreamSlot(pub u16);

impl StreamSlot {
    /// Streams in one broker. The slot after the last stands for the API.
    pub const COUNT_MAX: usize = ConnId::STREAMS_MAX - 1;
    const API: Self = Self(Self::COUNT_MAX as u16);

    pub fn index(self) -> usize {
        self.0.into()
    }
}

/// What a message is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CommandKind {
    Publish,
    Ack,
    Pull,
    FlowControl,
    DirectGet,
    /// A subscription to the message's subject has come or gone.
    Interest,
    /// An API request that names this stream.
    Request,
    /// An API request, on the shard where it was published.
    Api,
    /// A publish whose subject follows a [`TraceLabel`](super::TraceLabel), and which is owed a trace event.
    Traced,
    /// The receipt for a dead letter. This kind and the next two come on private subscriptions: see `Subscriptions::open`.
    DeadLetter,
    /// A chunk of a restore, or the ack of a snapshot's.
    Transfer,
    /// What an origin says to its mirror, or to a stream that sources it.
    Copy,
}

impl CommandKind {
    pub fn from_byte(byte: u8) -> Self {
        use CommandKind::*;
        const ALL: [CommandKind; 12] =
            [Publish, Ack, Pull, FlowControl, DirectGet, Interest, Request, Api, Traced, DeadLetter, Transfer, Copy];
        ALL[usize::from(byte).min(ALL.len() - 1)]
    }
}

/// Where a stream is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Address {
    pub account: AccountId,
    pub shard: ShardId,
    pub slot: StreamSlot,
    /// Tells a stream from earlier ones in its slot.
    pub generation: u32,
}

impl Address {
    pub fn of_api(shard: ShardId) -> Self {
        Self { account: AccountId::GLOBAL, shard, slot: StreamSlot::API, generation: 0 }
    }

    /// The kind of command and the slot in a subscription that [`Address::target`] made.
    #[inline]
    pub fn parts(sub: SubId) -> (CommandKind, StreamSlot) {
        (CommandKind::from_byte((sub.slot >> 16) as u8), StreamSlot(sub.slot as u16))
    }

    /// The same stream's subscription for another kind of command.
    pub fn with_kind(sub: SubId, kind: CommandKind) -> SubId {
        SubId { slot: sub.slot & !(0xff << 16) | (kind as u32) << 16, ..sub }
    }

    /// The connection that the stream counts as, when it sends and when it asks its publishers to pause.
    pub fn conn(self) -> ConnAddr {
        ConnAddr::new(self.shard, ConnId::of_stream(self.slot.0))
    }

    pub fn target(self, kind: CommandKind) -> Target {
        let bits = (kind as u32) << 16 | u32::from(self.slot.0);
        Target { conn: self.conn(), sub: SubId::of_jetstream(bits, self.generation) }
    }
}
