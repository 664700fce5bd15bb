//! The accounts and imports in force, in the form in which a shard consults them.

use std::collections::BTreeSet;
use std::sync::Arc;

use hashbrown::{HashMap, HashSet};

use super::account::Account;
use super::imports::Import;
use crate::base::ids::{AccountId, ImportId};

/// Copies of the table share their accounts and imports. Reading one changes no reference count.
#[derive(Clone)]
pub struct AccountTable {
    /// By id. An id is never reused, so what is left of a removed account can never reach another.
    accounts: Vec<Arc<Account>>,
    imports: HashMap<ImportId, Arc<Import>>,
    system_account: Option<AccountId>,
    response_prefix: Arc<str>,
    /// How many changes have been applied.
    version: usize,
}

#[derive(Clone)]
pub(super) enum TableChange {
    /// Replaces an account, or adds the one with the next id.
    SetAccount(AccountId, Arc<Account>),
    SetImport(ImportId, Arc<Import>),
    RemoveImport(ImportId),
}

/// What has happened to the table since the last changes were taken. Every shard must apply them all, in order.
#[derive(Default)]
pub struct AccountChanges {
    /// The version that the first change applies to.
    first_version: usize,
    changes: Vec<TableChange>,
    /// The accounts that have gone, or whose limits have changed.
    to_review: HashSet<AccountId>,
    affected: BTreeSet<AccountId>,
}

impl AccountTable {
    pub(super) fn new(system_account: Option<AccountId>) -> Self {
        let random: String = std::iter::repeat_with(fastrand::alphanumeric).take(6).collect();
        let response_prefix = format!("_R_.{random}.").into();
        Self { accounts: Vec::new(), imports: HashMap::new(), system_account, response_prefix, version: 0 }
    }

    /// The id must be one that this table has had, as a connection's and an import's are.
    #[inline]
    pub fn get(&self, id: AccountId) -> &Account {
        &self.accounts[id.index()]
    }

    /// Returns `None` for an id that is newer than this copy of the table, or that only the store has named.
    #[inline]
    pub fn find(&self, id: AccountId) -> Option<&Account> {
        self.accounts.get(id.index()).map(|account| &**account)
    }

    /// Returns an empty name for an id that the table does not have.
    #[inline]
    pub fn name_of(&self, id: AccountId) -> &str {
        self.find(id).map_or("", |account| &account.name)
    }

    /// Returns `None` for an import that has ended, or that is newer than this copy of the table.
    #[inline]
    pub fn import(&self, id: ImportId) -> Option<&Import> {
        self.imports.get(&id).map(|import| &**import)
    }

    pub fn system_account(&self) -> Option<AccountId> {
        self.system_account
    }

    /// The start of every reply subject that stands in for one in another account.
    #[inline]
    pub fn response_prefix(&self) -> &str {
        &self.response_prefix
    }

    /// The id that the next account to be added must have.
    pub(super) fn next_id(&self) -> AccountId {
        AccountId(self.accounts.len() as u32)
    }

    /// Brings a shard's copy up to date.
    pub fn apply(&mut self, changes: &AccountChanges) {
        if !changes.changes.is_empty() {
            assert_eq!(self.version, changes.first_version, "a shard applies all changes, in order");
            changes.changes.iter().for_each(|change| self.apply_one(change.clone()));
        }
    }

    /// Applies a change to the original table, and adds it to those that the copies have yet to apply.
    pub(super) fn record(&mut self, change: TableChange, changes: &mut AccountChanges) {
        if changes.changes.is_empty() {
            changes.first_version = self.version;
        }
        if let TableChange::SetAccount(id, new) = &change
            && self.find(*id).is_some_and(|old| old.exists && (!new.exists || old.limits != new.limits))
        {
            changes.to_review.insert(*id);
        }
        changes.changes.push(change.clone());
        self.apply_one(change);
    }

    fn apply_one(&mut self, change: TableChange) {
        self.version += 1;
        match change {
            TableChange::SetAccount(id, account) if id == self.next_id() => self.accounts.push(account),
            TableChange::SetAccount(id, account) => self.accounts[id.index()] = account,
            TableChange::SetImport(id, import) => _ = self.imports.insert(id, import),
            TableChange::RemoveImport(id) => _ = self.imports.remove(&id),
        }
    }
}

impl AccountChanges {
    /// The accounts that have come, changed or gone, and those at the other end of an import that may have.
    pub fn affected(&self) -> impl Iterator<Item = AccountId> {
        self.affected.iter().copied()
    }

    pub(super) fn note_affected(&mut self, account: AccountId) {
        self.affected.insert(account);
    }

    /// Whether the account's connections may have to close.
    pub fn affect_connections_of(&self, account: AccountId) -> bool {
        self.to_review.contains(&account)
    }

    pub fn affect_any_connection(&self) -> bool {
        !self.to_review.is_empty()
    }

    #[cfg(test)]
    pub(super) fn len(&self) -> usize {
        self.changes.len()
    }
}
