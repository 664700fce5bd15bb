//! Reads a list that a server gives in pages, and misses no member that is there throughout. It does no I/O.
//!
//! A page is asked for by its offset in a list that is sorted by name, so removing an earlier member moves a later one
//! onto a page that has been read. Each page must therefore begin at or before the last name so far, or it is asked for
//! again from further back.

use std::collections::BTreeMap;

/// How many members of a page are asked for again with the next, so that a few removals cost no further request.
const OVERLAP: usize = 8;
/// Pages in a row that bring nothing new.
const FRUITLESS_PAGES_MAX: u32 = 64;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("a list that changes faster than it can be read")]
pub struct ListKeepsChanging;

pub struct Pages<T> {
    members: BTreeMap<String, T>,
    /// `None` once the list is whole.
    offset: Option<usize>,
    fruitless_pages: u32,
}

impl<T> Pages<T> {
    pub fn new() -> Self {
        Self { members: BTreeMap::new(), offset: Some(0), fruitless_pages: 0 }
    }

    /// The offset to ask for next.
    pub fn poll_offset(&self) -> Option<usize> {
        self.offset
    }

    /// Takes the members from that offset on, with their names, and the length of the list at that time.
    pub fn handle_page(&mut self, page: Vec<(String, T)>, total: usize) -> Result<(), ListKeepsChanging> {
        let Some(offset) = self.offset else { return Ok(()) };
        let count_before = self.members.len();
        let first_and_last = page.first().zip(self.members.last_key_value());
        let is_joined = offset == 0 || first_and_last.is_some_and(|((first, _), (last, _))| first <= last);
        if is_joined {
            let end = offset + page.len();
            self.offset = (end < total).then(|| end - page.len().div_ceil(2).min(OVERLAP));
            self.members.extend(page);
        } else {
            self.offset = Some(offset.min(total).saturating_sub(OVERLAP << self.fruitless_pages.min(20)));
        }
        self.fruitless_pages = if self.members.len() > count_before { 0 } else { self.fruitless_pages + 1 };
        if self.fruitless_pages > FRUITLESS_PAGES_MAX + self.members.len() as u32 / 64 {
            Err(ListKeepsChanging)
        } else {
            Ok(())
        }
    }

    /// In the order of their names.
    pub fn into_members(self) -> Vec<T> {
        self.members.into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const PAGE_LEN: usize = 256;

    /// Returns what was read, and the number of pages.
    fn read(list: &mut BTreeSet<String>, mut change: impl FnMut(&mut BTreeSet<String>)) -> (BTreeSet<String>, usize) {
        let (mut pages, mut count) = (Pages::new(), 0);
        while let Some(offset) = pages.poll_offset() {
            let page = list.iter().skip(offset).take(PAGE_LEN).map(|name| (name.clone(), name.clone())).collect();
            pages.handle_page(page, list.len()).unwrap();
            change(list);
            count += 1;
        }
        (pages.into_members().into_iter().collect(), count)
    }

    #[test]
    fn no_lasting_member_is_missed_while_others_come_and_go() {
        for seed in 0..40 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let lasting: BTreeSet<_> = (0..rng.usize(..900)).map(|_| format!("{:08}-lasting", rng.u32(..))).collect();
            let mut list = lasting.clone();
            list.extend((0..rng.usize(..2000)).map(|_| format!("{:08}", rng.u32(..))));
            let (found, _) = read(&mut list, |list| {
                let odds = rng.u32(1..20);
                list.retain(|name| lasting.contains(name) || rng.u32(..odds) > 0);
                list.extend((0..rng.usize(..100)).map(|_| format!("{:08}", rng.u32(..))));
            });
            assert!(found.is_superset(&lasting), "seed {seed}");
        }
    }

    #[test]
    fn a_still_list_takes_hardly_more_pages_than_it_has() {
        for (len, pages) in [(0, 1), (PAGE_LEN, 1), (PAGE_LEN + 1, 2), (20 * PAGE_LEN, 21)] {
            let mut list: BTreeSet<_> = (0..len).map(|number| number.to_string()).collect();
            assert_eq!(read(&mut list, |_| {}), (list, pages));
        }
    }

    #[test]
    fn a_server_that_never_gives_the_rest_is_given_up_on() {
        let mut pages = Pages::<()>::new();
        assert_eq!((0..1000).try_for_each(|_| pages.handle_page(Vec::new(), 5)), Err(ListKeepsChanging));
    }
}
