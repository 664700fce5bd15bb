//! How the trie and the rings name a way into another account. It subscribes under ids that no client or stream has.

use super::Target;
use crate::base::ids::{ConnAddr, ConnId, ShardId, SubId};

const TRACE: u32 = 1;
const RESPONSES: u32 = 1 << 29;
const RESPONSE: u32 = 1 << 28;
const RESPONDER: u32 = RESPONSES | RESPONSE;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ImportTarget {
    /// The import with this id.
    Import(u32),
    /// All the reply subjects that stand in for other accounts' own.
    Responses,
    /// One of those, on its way to the shard that remembers the request.
    Response { slot: u32, secret: u32 },
    /// Who sent it, if the request is being timed.
    Responder { slot: u32, secret: u32 },
    /// A traced message on its way to a subscriber's shard, or word of what became of it.
    Trace,
}

impl ImportTarget {
    /// Requests that one shard can name.
    pub const SLOTS_MAX: usize = RESPONSE as usize;

    /// `sub` must be a crossing's.
    pub fn of(sub: SubId) -> Self {
        let (slot, secret) = (sub.slot % RESPONSE, sub.generation);
        match sub.slot & RESPONDER {
            RESPONSES => Self::Responses,
            RESPONSE => Self::Response { slot, secret },
            RESPONDER => Self::Responder { slot, secret },
            _ if slot == TRACE => Self::Trace,
            _ => Self::Import(sub.generation),
        }
    }

    pub fn target(self) -> Target {
        let (slot, generation) = match self {
            Self::Import(id) => (0, id),
            Self::Trace => (TRACE, 0),
            Self::Responses => (RESPONSES, 0),
            Self::Response { slot, secret } => (RESPONSE | slot, secret),
            Self::Responder { slot, secret } => (RESPONDER | slot, secret),
        };
        let conn = ConnAddr::new(ShardId(0), ConnId::of_stream(u16::MAX));
        Target { conn, sub: SubId { slot: SubId::SERVICE_BIT | SubId::IMPORT_BIT | slot, generation } }
    }
}
