//! Accounts' names and ids. A name keeps its id for the life of the broker, and no other name ever gets that id, so
//! what is left of a removed account can never reach a new one.

use std::sync::{Arc, RwLock};

use hashbrown::HashMap;

use super::Sublist;
use crate::base::ids::AccountId;

/// The table of names, which grows only by the names in config files and in the store.
pub(super) struct Names(RwLock<Table>);

struct Table {
    by_id: Vec<Arc<str>>,
    ids: HashMap<Arc<str>, AccountId>,
}

impl Default for Names {
    fn default() -> Self {
        let global: Arc<str> = "$G".into();
        Self(RwLock::new(Table { by_id: vec![Arc::clone(&global)], ids: [(global, AccountId::GLOBAL)].into() }))
    }
}

/// These take a lock, so they are not for the message path.
impl Sublist {
    /// Gives the name an id if it has none.
    pub fn account_id(&self, name: &str) -> AccountId {
        let Table { by_id, ids } = &mut *self.names.0.write().expect("a panic aborts");
        *ids.entry(name.into()).or_insert_with_key(|name| {
            by_id.push(Arc::clone(name));
            AccountId(by_id.len() as u32 - 1)
        })
    }

    pub fn find_account(&self, name: &str) -> Option<AccountId> {
        self.names.0.read().expect("a panic aborts").ids.get(name).copied()
    }

    pub fn account_name(&self, id: AccountId) -> Arc<str> {
        Arc::clone(&self.names.0.read().expect("a panic aborts").by_id[id.index()])
    }
}
