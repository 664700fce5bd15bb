//! The hashes that all servers must compute alike: an account's place in a pool of routes, and the way back for a reply.

use aws_lc_rs::digest::{SHA256, digest};

/// Begins a reply subject that names the cluster and the server where the request came from.
pub const ROUTED_REPLY_PREFIX: &[u8] = b"_GR_.";
const BASE62: &[u8; 62] = b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz";

/// The connection of a pool that carries an account. The hash is FNV-1a.
pub fn pool_index(account: &str, pool_size: usize) -> usize {
    let hash = account.bytes().fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    hash as usize % pool_size.max(1)
}

/// Stands for a cluster's name or a server's id.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct NameHash([u8; 6]);

impl NameHash {
    pub fn of(name: &str) -> Self {
        let hash = digest(&SHA256, name.as_bytes());
        Self(std::array::from_fn(|index| BASE62[usize::from(hash.as_ref()[index]) % BASE62.len()]))
    }
}

/// Where a reply must go. It is spelled `_GR_.<cluster>.<server>.` before the reply subject.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct ReplyRoute {
    pub cluster: NameHash,
    pub server: NameHash,
}

impl ReplyRoute {
    /// Returns the route that a subject starts with, and the rest of the subject.
    #[inline]
    pub fn split(subject: &[u8]) -> Option<(Self, &[u8])> {
        let (cluster, rest) = subject.strip_prefix(ROUTED_REPLY_PREFIX)?.split_first_chunk()?;
        let (server, rest) = rest.strip_prefix(b".")?.split_first_chunk()?;
        let rest = rest.strip_prefix(b".").filter(|rest| !rest.is_empty())?;
        Some((Self { cluster: NameHash(*cluster), server: NameHash(*server) }, rest))
    }

    /// A subject without its route, if it has one.
    #[inline]
    pub fn strip(subject: &[u8]) -> &[u8] {
        Self::split(subject).map_or(subject, |(_, rest)| rest)
    }

    pub fn write(&self, out: &mut Vec<u8>) {
        for part in [ROUTED_REPLY_PREFIX, &self.cluster.0, b".", &self.server.0, b"."] {
            out.extend_from_slice(part);
        }
    }
}
