//! Finds a stream's consumers by their filters. Adding or removing one does not pass over the others.

use std::collections::BTreeSet;

use super::ConsumerId;
use crate::store::Filter;
use crate::subject::{Trie, Walk};

#[derive(Default)]
pub struct FilterIndex {
    unfiltered: BTreeSet<ConsumerId>,
    by_pattern: Trie<BTreeSet<ConsumerId>>,
    filtered_count: usize,
    walk: Walk,
}

impl FilterIndex {
    pub fn insert(&mut self, id: ConsumerId, filter: &Filter) {
        if filter.is_everything() {
            self.unfiltered.insert(id);
            return;
        }
        self.filtered_count += 1;
        for pattern in filter.patterns() {
            self.by_pattern.get_or_insert_with(pattern, BTreeSet::new).insert(id);
        }
    }

    /// `filter` is the one that the consumer was inserted with.
    pub fn remove(&mut self, id: ConsumerId, filter: &Filter) {
        if self.unfiltered.remove(&id) {
            return;
        }
        self.filtered_count -= 1;
        for pattern in filter.patterns() {
            self.by_pattern.update(pattern, |ids| {
                ids.remove(&id);
                !ids.is_empty()
            });
        }
    }

    /// Replaces the contents of `ids` with the consumers whose filters match.
    #[inline]
    pub fn matching(&mut self, subject: &[u8], ids: &mut Vec<ConsumerId>) {
        ids.clear();
        if self.filtered_count > 0 {
            let mut patterns = 0;
            self.by_pattern.for_each_match(subject, &mut self.walk, |more| {
                patterns += 1;
                ids.extend(more);
            });
            // One consumer's patterns may intersect.
            if patterns > 1 {
                ids.sort_unstable();
                ids.dedup();
            }
        }
        if !self.unfiltered.is_empty() {
            ids.extend(&self.unfiltered);
        }
    }

    /// The first consumer whose filter matches and that `accepts` holds for. Those without a filter come first.
    #[inline]
    pub fn find(&mut self, subject: &[u8], mut accepts: impl FnMut(ConsumerId) -> bool) -> Option<ConsumerId> {
        let mut found = self.unfiltered.iter().copied().find(|&id| accepts(id));
        if found.is_none() && self.filtered_count > 0 {
            self.by_pattern.for_each_match(subject, &mut self.walk, |ids| {
                found = found.or_else(|| ids.iter().copied().find(|&id| accepts(id)));
            });
        }
        found
    }

    /// Whether `accepts` holds for a consumer that could get a message which `filter` matches.
    pub fn any_overlap(&self, filter: &Filter, accepts: impl Fn(ConsumerId) -> bool) -> bool {
        let has_one = |ids: &BTreeSet<ConsumerId>| ids.iter().any(|&id| accepts(id));
        let overlaps = |pattern: &[u8]| self.by_pattern.any_overlap(pattern, has_one);
        has_one(&self.unfiltered)
            || filter.is_everything() && overlaps(b">")
            || filter.patterns().iter().any(|pattern| overlaps(pattern))
    }
}
