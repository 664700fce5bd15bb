//! Accounts: their limits and mappings, and the imports by which a message leaves one for another.
//!
//! One account can be added, replaced or removed at a cost that follows its own size and the imports from it. No other
//! account is rebuilt, and only its own connections are looked at again.
//!
//! [`Accounts`] makes every change. It keeps the [`AccountTable`], and the imports' entries in the trie. Each shard has
//! a copy of the table, which it reads without a lock and keeps current by applying the [`AccountChanges`].
//! Monitoring and JetStream read [`Accounts`] itself, off the shards.

mod account;
mod imports;
mod mappings;
mod table;
#[cfg(test)]
mod tests;
mod writer;

pub use account::Account;
pub use imports::{ExportId, Import, ServiceImport};
pub use mappings::Mapped;
pub use table::{AccountChanges, AccountTable};
pub use writer::Accounts;
