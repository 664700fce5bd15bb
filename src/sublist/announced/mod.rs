//! The interest that other servers are told of, counted by whose it is.
//!
//! It says what a server should hear now, and not what it has heard. A link sends the present weight of each key that
//! has changed, and repeats mean nothing to the receiver. So changes and a listing may reach a link in any order, and
//! still leave the other server right. Nothing but imports is counted on a broker that has no links.
//!
//! A **key** is a filter, and for a queue group a space and the group's name.

mod changes;
mod shadows;
mod tally;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

pub use self::changes::{Audiences, Change, ChangeBoard};
pub use self::shadows::StreamImport;
pub use self::tally::{Holder, HolderKind, LOOP_DETECTION_PREFIX, Tally, Viewer};
use crate::base::ids::{AccountId, ImportId};

pub fn key_of(filter: &[u8], group: Option<&[u8]>) -> Arc<[u8]> {
    group.map_or_else(|| filter.into(), |group| [filter, group].join(&b' ').into())
}

pub fn split_key(key: &[u8]) -> (&[u8], Option<&[u8]>) {
    memchr::memchr(b' ', key).map_or((key, None), |at| (&key[..at], Some(&key[at + 1..])))
}

#[derive(Default)]
pub struct Announced {
    pub is_enabled: bool,
    by_account: Vec<BTreeMap<Arc<[u8]>, Tally>>,
    /// By importer.
    stream_imports: BTreeMap<(AccountId, ImportId), StreamImport>,
    /// The keys of queue groups whose shadows have changed, for the trie to follow.
    pub changed_shadows: Vec<(AccountId, Arc<[u8]>)>,
}

impl Announced {
    pub fn get(&self, account: AccountId, key: &[u8]) -> Option<&Tally> {
        self.by_account.get(account.index())?.get(key)
    }

    pub fn account_count(&self) -> usize {
        self.by_account.len()
    }

    pub fn keys_after(&self, account: AccountId, key: Option<&[u8]>) -> impl Iterator<Item = (&Arc<[u8]>, &Tally)> {
        let range = (key.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded);
        self.by_account.get(account.index()).into_iter().flat_map(move |keys| keys.range::<[u8], _>(range))
    }

    /// Changes a holder's weight under a key, and in the accounts whose streams the key imports.
    pub fn count(&mut self, board: &ChangeBoard, account: AccountId, key: &Arc<[u8]>, holder: Holder<'_>, delta: i64) {
        self.count_here(board, account, key, holder, delta);
        let Some(kind) = holder.kind.shadow() else { return };
        let imports = self.stream_imports.range((account, ImportId(0))..=(account, ImportId(u32::MAX)));
        let shadows: Vec<_> = imports.filter_map(|(_, it)| Some((it.exporter, it.shadow_of(key)?))).collect();
        shadows.iter().for_each(|(exporter, key)| self.count_here(board, *exporter, key, kind.into(), delta));
    }

    fn count_here(&mut self, board: &ChangeBoard, account: AccountId, key: &Arc<[u8]>, holder: Holder<'_>, delta: i64) {
        if self.by_account.len() <= account.index() {
            self.by_account.resize_with(account.index() + 1, BTreeMap::new);
        }
        let (keys, is_group) = (&mut self.by_account[account.index()], split_key(key).1.is_some());
        let tally = keys.entry(Arc::clone(key)).or_default();
        let audiences = tally.add(holder, delta, is_group);
        if tally.is_empty() {
            keys.remove(key);
        }
        if is_group && holder.kind == HolderKind::Shadow {
            self.changed_shadows.push((account, Arc::clone(key)));
        }
        let leaf = holder.origin.filter(|_| matches!(holder.kind, HolderKind::Leaf | HolderKind::Hub));
        board.post(audiences, || Change { account, key: Arc::clone(key), leaf: leaf.cloned(), audiences });
    }

    pub fn add_stream_import(&mut self, board: &ChangeBoard, importer: AccountId, id: ImportId, import: StreamImport) {
        self.count_shadows(board, importer, &import, 1);
        self.stream_imports.insert((importer, id), import);
    }

    pub fn remove_stream_import(&mut self, board: &ChangeBoard, importer: AccountId, id: ImportId) {
        if let Some(import) = self.stream_imports.remove(&(importer, id)) {
            self.count_shadows(board, importer, &import, -1);
        }
    }

    fn count_shadows(&mut self, board: &ChangeBoard, importer: AccountId, import: &StreamImport, sign: i64) {
        if !self.is_enabled {
            return;
        }
        let keys = self.keys_after(importer, None);
        let shadows: Vec<_> = keys.filter_map(|(key, it)| Some((import.shadow_of(key)?, it.shadows()))).collect();
        for (key, shadows) in shadows {
            for (kind, weight) in shadows.into_iter().filter(|&(_, weight)| weight > 0) {
                self.count_here(board, import.exporter, &key, kind.into(), sign * weight as i64);
            }
        }
    }
}
