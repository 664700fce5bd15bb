//! Which accounts a link carries.

use std::collections::BTreeSet;

use crate::base::ids::AccountId;
use crate::protocol::link::pool_index;

pub enum Scope {
    /// A leaf link, or a pinned route.
    One(AccountId),
    /// One connection of a pool. The other server may spread its accounts differently, so it may send any on it.
    Pooled {
        index: usize,
        size: usize,
        pinned: BTreeSet<String>,
    },
    All,
}

impl Scope {
    #[inline]
    pub fn only(&self) -> Option<AccountId> {
        if let Self::One(account) = *self { Some(account) } else { None }
    }

    /// Whether this server tells of the account's interest on the link.
    pub fn announces(&self, account: AccountId, name: &str) -> bool {
        match self {
            Self::One(only) => *only == account,
            Self::Pooled { index, size, pinned } => pool_index(name, *size) == *index && !pinned.contains(name),
            Self::All => true,
        }
    }
}
