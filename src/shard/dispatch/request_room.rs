//! Bounds the memory of the cross-account requests that one shard remembers.
//!
//! A request that awaits its first response is never forgotten early, so at their limit a new one is refused. One that
//! has been answered stays only in case more responses follow. Those never cause a refusal: at their limit, the one
//! that has been silent longest gives way.

use hashbrown::HashMap;

use crate::base::ids::{AccountId, ImportId};

/// The memory for one account's unanswered requests through one import. It holds some 800,000.
const IMPORT_BYTES_MAX: usize = 128 << 20;
/// The same for all its imports together, so that one service that never answers leaves room for the others.
const ACCOUNT_BYTES_MAX: usize = 2 * IMPORT_BYTES_MAX;
/// The memory for one account's answered requests.
const ANSWERED_BYTES_MAX: usize = 128 << 20;

/// What one request counts for.
#[derive(Clone, Copy)]
pub struct Charge {
    pub account: AccountId,
    pub import: ImportId,
    pub bytes: usize,
}

/// The requests that await their first response.
#[derive(Default)]
pub struct Unanswered {
    bytes_by_account: Vec<usize>,
    /// An import has an entry only while it has requests.
    bytes_by_import: HashMap<(AccountId, ImportId), usize>,
}

impl Unanswered {
    pub fn has_room(&self, account: AccountId, import: ImportId) -> bool {
        let of_account = self.bytes_by_account.get(account.index()).copied().unwrap_or(0);
        let of_import = || self.bytes_by_import.get(&(account, import)).copied().unwrap_or(0);
        of_account < IMPORT_BYTES_MAX || of_account < ACCOUNT_BYTES_MAX && of_import() < IMPORT_BYTES_MAX
    }

    pub fn add(&mut self, Charge { account, import, bytes }: Charge) {
        *entry_of(&mut self.bytes_by_account, account.index()) += bytes;
        *self.bytes_by_import.entry((account, import)).or_default() += bytes;
    }

    pub fn remove(&mut self, Charge { account, import, bytes }: Charge) {
        self.bytes_by_account[account.index()] -= bytes;
        let rest = |_: &_, before| (before > bytes).then(|| before - bytes);
        self.bytes_by_import.entry((account, import)).and_replace_entry_with(rest);
    }
}

/// The requests that have been answered, in one list for each account, by the time of their last response.
#[derive(Default)]
pub struct Answered {
    lists: Vec<List>,
    /// By slot.
    links: Vec<Links>,
}

#[derive(Default)]
struct List {
    oldest: Option<u32>,
    newest: Option<u32>,
    bytes: usize,
}

#[derive(Default, Clone, Copy)]
struct Links {
    older: Option<u32>,
    newer: Option<u32>,
}

impl Answered {
    /// Makes the request in `slot` the newest of its account's list.
    pub fn add(&mut self, slot: u32, Charge { account, bytes, .. }: Charge) {
        let list = entry_of(&mut self.lists, account.index());
        let older = list.newest.replace(slot);
        list.bytes += bytes;
        *entry_of(&mut self.links, slot as usize) = Links { older, newer: None };
        *older.map_or(&mut list.oldest, |older| &mut self.links[older as usize].newer) = Some(slot);
    }

    pub fn remove(&mut self, slot: u32, Charge { account, bytes, .. }: Charge) {
        let (list, Links { older, newer }) = (&mut self.lists[account.index()], self.links[slot as usize]);
        list.bytes -= bytes;
        *older.map_or(&mut list.oldest, |older| &mut self.links[older as usize].newer) = newer;
        *newer.map_or(&mut list.newest, |newer| &mut self.links[newer as usize].older) = older;
    }

    /// The slot of the request that must give way, if the account is beyond its limit.
    pub fn surplus(&self, account: AccountId) -> Option<u32> {
        self.lists.get(account.index()).filter(|list| list.bytes > ANSWERED_BYTES_MAX)?.oldest
    }
}

fn entry_of<T: Default>(table: &mut Vec<T>, index: usize) -> &mut T {
    if table.len() <= index {
        table.resize_with(index + 1, T::default);
    }
    &mut table[index]
}

#[cfg(test)]
mod tests {
    use super::*;

    fn charge(account: u32, import: u32, bytes: usize) -> Charge {
        Charge { account: AccountId(account), import: ImportId(import), bytes }
    }

    #[test]
    fn a_full_import_leaves_room_for_another_and_a_full_account_for_other_accounts() {
        let mut requests = Unanswered::default();
        let room = |it: &Unanswered| [(1, 1), (1, 3), (2, 1)].map(|(a, i)| it.has_room(AccountId(a), ImportId(i)));
        requests.add(charge(1, 1, IMPORT_BYTES_MAX));
        assert_eq!(room(&requests), [false, true, true]);
        requests.add(charge(1, 2, IMPORT_BYTES_MAX));
        assert_eq!(room(&requests), [false, false, true]);
        requests.remove(charge(1, 1, IMPORT_BYTES_MAX));
        assert_eq!((room(&requests), requests.bytes_by_import.len()), ([true; 3], 1));
    }

    #[test]
    fn answered_requests_give_way_in_the_order_of_their_last_responses_and_only_within_their_account() {
        let (mut requests, half) = (Answered::default(), charge(1, 1, ANSWERED_BYTES_MAX / 2));
        requests.add(9, charge(2, 1, 1));
        (0..5).for_each(|slot| requests.add(slot, half));
        for slot in [2, 0, 0] {
            requests.remove(slot, half);
            requests.add(slot, half);
        }
        let mut gone = Vec::new();
        while let Some(slot) = requests.surplus(AccountId(1)) {
            requests.remove(slot, half);
            gone.push(slot);
        }
        assert_eq!((gone, requests.surplus(AccountId(2))), (vec![1, 3, 4], None));
    }
}
