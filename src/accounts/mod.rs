//! Accounts: their limits and mappings, and the imports by which a message leaves one for another.

pub mod account;
pub mod imports;
pub mod mappings;
