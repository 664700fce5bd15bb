//! Accounts' names and ids. A name keeps its id for the life of the broker, and no other name ever gets that id, so
//! what is left of a removed account can never reach a new one.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, RwLock};

use hashbrown::HashMap;

use super::Sublist;
use crate::base::ids::AccountId;

const FOREIGN_NAMES_MAX: usize = 1 << 16;
const FOREIGN_NAME_BYTES_MAX: usize = 256;

/// The table of names, and how many of them other servers have added. The rest are from config files and the store.
pub(super) struct Names(RwLock<Table>, AtomicUsize);

struct Table {
    by_id: Vec<Arc<str>>,
    ids: HashMap<Arc<str>, AccountId>,
}

impl Default for Names {
    fn default() -> Self {
        let global: Arc<str> = "$G".into();
        Self(
            RwLock::new(Table { by_id: vec![Arc::clone(&global)], ids: [(global, AccountId::GLOBAL)].into() }),
            AtomicUsize::new(0),
        )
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

    /// The same for a name that only another server knows. Returns `None` once there are too many of those.
    pub fn foreign_account_id(&self, name: &str) -> Option<AccountId> {
        let foreign_count = &self.names.1;
        let has_room = name.len() <= FOREIGN_NAME_BYTES_MAX && foreign_count.fetch_add(1, Relaxed) < FOREIGN_NAMES_MAX;
        has_room.then(|| self.account_id(name))
    }

    pub fn find_account(&self, name: &str) -> Option<AccountId> {
        self.names.0.read().expect("a panic aborts").ids.get(name).copied()
    }

    pub fn account_name(&self, id: AccountId) -> Arc<str> {
        Arc::clone(&self.names.0.read().expect("a panic aborts").by_id[id.index()])
    }
}
