//! The subjects that a reader wants.

use std::cell::RefCell;

use crate::subject::{self, Trie, Walk};

/// Beyond this many patterns, a trie is quicker than trying each.
const TRIED_IN_TURN_MAX: usize = 4;

/// With no patterns, it matches everything.
#[derive(Default)]
pub struct Filter {
    patterns: Vec<Box<[u8]>>,
    is_literal: bool,
    trie: Option<Box<(Trie<()>, RefCell<Walk>)>>,
}

impl Filter {
    /// An empty pattern is none.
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
            patterns.iter().for_each(|pattern| *trie.get_or_insert_with(pattern, || ()));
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

    /// Whether its patterns are all the subjects that it matches.
    pub fn is_literal(&self) -> bool {
        self.is_literal
    }

    #[inline]
    pub fn matches(&self, subject: &[u8]) -> bool {
        if let Some((trie, walk)) = self.trie.as_deref() {
            let mut matches = false;
            trie.for_each_match(subject, &mut walk.borrow_mut(), |()| matches = true);
            return matches;
        }
        self.is_everything() || self.patterns.iter().any(|pattern| subject::filter_matches(pattern, subject))
    }
}
