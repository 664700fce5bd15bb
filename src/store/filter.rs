//! The subjects that a reader wants.

use std::cell::RefCell;

use crate::subject::{self, Trie, Walk};

/// Beyond this many patterns, a trie is quicker than trying each.
const TRIED_IN_TURN_MAX: usize = 4;

/// A set of subject patterns. A filter with no patterns matches everything.
#[derive(Default)]
pub struct Filter {
    patterns: Vec<Box<[u8]>>,
    is_literal: bool,
    trie: Option<Box<(Trie<usize>, RefCell<Walk>)>>,
}

impl Filter {
    /// Empty patterns are ignored.
    pub fn new<T: AsRef<[u8]>>(patterns: impl IntoIterator<Item = T>) -> Self {
        let mut patterns: Vec<Box<[u8]>> = patterns.into_iter().map(|pattern| pattern.as_ref().into()).collect();
        patterns.retain(|pattern| !pattern.is_empty());
        patterns.sort_unstable();
        patterns.dedup();
        if patterns.iter().any(|pattern| **pattern == *b">") {
            patterns.clear();
        }
        let is_literal = |pattern: &[u8]| !subject::tokens(pattern).any(subject::is_wildcard);
        let trie = (patterns.len() > TRIED_IN_TURN_MAX).then(|| {
            let mut trie = Trie::default();
            patterns.iter().enumerate().for_each(|(place, pattern)| _ = trie.get_or_insert_with(pattern, || place));
            Box::new((trie, RefCell::default()))
        });
        Self { is_literal: !patterns.is_empty() && patterns.iter().all(|pattern| is_literal(pattern)), patterns, trie }
    }

    pub fn patterns(&self) -> &[Box<[u8]>] {
        &self.patterns
    }

    #[inline]
    pub fn is_everything(&self) -> bool {
        self.patterns.is_empty()
    }

    /// Whether the filter has patterns and none has a wildcard, so that they are the very subjects that it matches.
    pub fn is_literal(&self) -> bool {
        self.is_literal
    }

    #[inline]
    pub fn matches(&self, subject: &[u8]) -> bool {
        self.is_everything() || self.first_match(subject).is_some()
    }

    /// Returns the index of the first pattern that matches.
    #[inline]
    pub(in crate::store) fn first_match(&self, subject: &[u8]) -> Option<usize> {
        let Some((trie, walk)) = self.trie.as_deref() else {
            return self.patterns.iter().position(|pattern| subject::filter_matches(pattern, subject));
        };
        let mut first: Option<usize> = None;
        trie.for_each_match(subject, &mut walk.borrow_mut(), |&place| first = Some(first.unwrap_or(place).min(place)));
        first
    }
}
