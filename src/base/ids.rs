//! Numbers that name things, each with a type of its own.

use std::fmt;

/// The core that owns a connection.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ShardId(pub u8);

impl ShardId {
    pub fn index(self) -> usize {
        usize::from(self.0)
    }

    /// The ids of a broker with `count` shards.
    pub fn all(count: usize) -> impl Iterator<Item = Self> {
        (0..count).map(|index| Self(u8::try_from(index).expect("the number of shards is validated")))
    }
}

/// A connection's slot on its shard. A later connection may reuse it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnId(pub u32);

impl ConnId {
    /// Connections on one shard, closing ones included. Accepting pauses there.
    pub const COUNT_MAX: usize = 1 << 20;

    /// How many ids follow those. Streams subscribe under them, and are paused under them.
    pub const STREAMS_MAX: usize = 1 << 16;

    pub fn of_stream(number: u16) -> Self {
        Self(Self::COUNT_MAX as u32 + u32::from(number))
    }

    #[inline]
    pub fn kind(self) -> ConnKind {
        if self.index() < Self::COUNT_MAX { ConnKind::Socket } else { ConnKind::Stream }
    }

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// What a [`ConnId`] stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ConnKind {
    Socket,
    /// A stream, or the JetStream API.
    Stream,
}

/// A connection's slot, as any shard can name it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnAddr(u32);

impl ConnAddr {
    pub fn new(shard: ShardId, conn: ConnId) -> Self {
        Self(conn.0 << 8 | u32::from(shard.0))
    }

    pub fn to_bits(self) -> u32 {
        self.0
    }

    pub fn from_bits(bits: u32) -> Self {
        Self(bits)
    }

    pub fn shard(self) -> ShardId {
        ShardId(self.0 as u8)
    }

    pub fn conn(self) -> ConnId {
        ConnId(self.0 >> 8)
    }
}

/// The number that INFO and the log give a connection. It is never reused.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ClientId(pub u64);

impl ClientId {
    /// The broker's own client in the system account.
    pub const INTERNAL: Self = Self(u64::MAX);
    /// The sender of what the broker publishes by itself, such as a stream's outputs. No connection has this number.
    pub const BROKER: Self = Self(0);
    /// Stands for whoever has sent a stream a command over a link.
    pub const BEYOND_A_LINK: Self = Self(u64::MAX - 1);
}

impl fmt::Display for ClientId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Names an entry of the subscription trie in eight bytes. [`SubId::kind`] says what the two numbers mean.
///
/// For a subscription they are its slot on its shard, and a generation that changes whenever the slot is vacated. So a
/// message that was sent to one occupant never reaches the next.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SubId {
    pub slot: u32,
    pub generation: u32,
}

/// What an entry of the subscription trie stands for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum EntryKind {
    /// A connection's subscription.
    Subscription,
    /// A subject that a stream, a consumer or the API listens to.
    JetStream,
    /// An import, which takes messages out of the entry's account.
    Import(ImportId),
    /// All the reply subjects that stand in for those of other accounts.
    Responses,
    /// The interest of another server. With [`Via::Local`], it is that of an account here which imports the subject.
    Link(Via),
}

/// The kind of link that a message or an interest has come over.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Via {
    /// None: it is from this server.
    #[default]
    Local,
    Route,
    /// A leaf link at whose other end is a leaf node of this server.
    Leaf,
    /// A leaf link at whose other end is this server's hub.
    Hub,
    Gateway,
}

impl Via {
    #[inline]
    pub fn is_leaf_link(self) -> bool {
        matches!(self, Self::Leaf | Self::Hub)
    }
}

/// A link to another server, as any shard can name it. No later connection has the same name.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LinkId {
    pub conn: ConnAddr,
    /// The low half of the connection's [`ClientId`].
    pub serial: u32,
}

impl LinkId {
    pub fn new(conn: ConnAddr, client: ClientId) -> Self {
        Self { conn, serial: client.0 as u32 }
    }
}

impl SubId {
    /// The kinds divide the slots among them. Subscriptions have all that lie before JetStream's.
    const FIRST_JETSTREAM_SLOT: u32 = 1 << 31;
    const FIRST_LINK_SLOT: u32 = 3 << 30;
    /// A link's slots have the [`Via`] above this many bits.
    pub const LINK_INDEX_BITS: u32 = 24;
    const IMPORT_SLOT: u32 = u32::MAX - 1;
    pub const RESPONSES: Self = Self { slot: u32::MAX, generation: 0 };

    /// JetStream chooses the meaning of `bits`, which must fit in the low 24 bits of the slot.
    pub fn of_jetstream(bits: u32, generation: u32) -> Self {
        Self { slot: Self::FIRST_JETSTREAM_SLOT | bits, generation }
    }

    /// `index` tells apart the entries that one link has under one filter.
    pub fn of_link(via: Via, index: u32, serial: u32) -> Self {
        Self { slot: Self::FIRST_LINK_SLOT | (via as u32) << Self::LINK_INDEX_BITS | index, generation: serial }
    }

    #[inline(always)]
    pub fn is_link(self) -> bool {
        (Self::FIRST_LINK_SLOT..Self::IMPORT_SLOT).contains(&self.slot)
    }

    pub fn of_import(id: ImportId) -> Self {
        Self { slot: Self::IMPORT_SLOT, generation: id.0 }
    }

    #[inline(always)]
    pub fn kind(self) -> EntryKind {
        match self.slot {
            ..Self::FIRST_JETSTREAM_SLOT => EntryKind::Subscription,
            Self::FIRST_JETSTREAM_SLOT..Self::FIRST_LINK_SLOT => EntryKind::JetStream,
            Self::FIRST_LINK_SLOT..Self::IMPORT_SLOT => {
                EntryKind::Link(match (self.slot - Self::FIRST_LINK_SLOT) >> Self::LINK_INDEX_BITS {
                    0 => Via::Local,
                    1 => Via::Route,
                    2 => Via::Leaf,
                    3 => Via::Hub,
                    _ => Via::Gateway,
                })
            }
            Self::IMPORT_SLOT => EntryKind::Import(ImportId(self.generation)),
            u32::MAX => EntryKind::Responses,
        }
    }
}

/// One import of one account. It is never reused, so an entry that outlives its import leads nowhere.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ImportId(pub u32);

/// A space of subjects that no other account can see.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct AccountId(pub u32);

impl AccountId {
    /// `$G`, where clients live unless they are given another account.
    pub const GLOBAL: Self = Self(0);

    pub fn index(self) -> usize {
        self.0 as usize
    }
}

/// A message's place in its stream; a redelivery keeps it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamSeq(pub u64);

impl StreamSeq {
    /// Comes before the first message.
    pub const NONE: Self = Self(0);
    pub const MAX: Self = Self(u64::MAX);

    #[inline]
    pub fn plus(self, count: u64) -> Self {
        Self(self.0.saturating_add(count))
    }

    #[inline]
    pub fn next(self) -> Self {
        self.plus(1)
    }

    #[inline]
    pub fn previous(self) -> Self {
        Self(self.0.saturating_sub(1))
    }
}

/// How far the second lies before the first; 0 if it does not.
impl std::ops::Sub for StreamSeq {
    type Output = u64;

    #[inline]
    fn sub(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }
}

/// One delivery by one consumer; a redelivery takes the next.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConsumerSeq(pub u64);
