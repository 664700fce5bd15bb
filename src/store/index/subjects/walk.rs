//! Visits each subject that may match one pattern once. It has two strategies, and costs at most about twice the better
//! one.
//!
//! It starts in the order of the texts, and skips each stretch that cannot match. Once it has wasted as many steps as
//! the pattern's shortest posting list is long, it uses that list for the rest.

use std::ops::Range;

use smallvec::SmallVec;

use super::index::{Index, Posting};
use super::slots::{Chunks, SubjectId};
use crate::subject::{first_token, is_wildcard, tokens};

/// How many ids one search of a tree fetches.
const BATCH_LEN_MAX: usize = 32;
/// Fewer wasted steps than this cost less than looking for a posting list.
const MISSES_TOLERATED: usize = 16;

/// The progress of a walk. Subjects may be removed between its steps, but none may be added.
#[derive(Debug)]
pub struct Walk {
    /// The walk in text order has finished with every text below this one. It may have got further while `batch` has
    /// ids.
    from: Vec<u8>,
    /// The ids that have been fetched, in reverse order.
    batch: SmallVec<[SubjectId; BATCH_LEN_MAX]>,
    misses: usize,
    /// What is left of the shortest list, and its whole length.
    list: Option<(Range<Posting>, usize)>,
    is_on_list: bool,
}

pub enum Step {
    /// The subject may match.
    Candidate(SubjectId),
    Missed,
    /// The step searched a tree for more ids.
    Fetched,
    Ended,
}

impl Walk {
    pub fn new(pattern: &[u8]) -> Self {
        Self { from: literal_prefix(pattern).into(), batch: SmallVec::new(), misses: 0, list: None, is_on_list: false }
    }

    pub fn step(&mut self, index: &Index, subjects: &Chunks, pattern: &[u8]) -> Step {
        let Some(id) = self.batch.pop() else {
            self.fetch(index, subjects, pattern);
            return if self.batch.is_empty() { Step::Ended } else { Step::Fetched };
        };
        let text = subjects.text(id);
        let is_behind = text < &self.from[..];
        let fit = match (is_behind, self.is_on_list) {
            (true, _) => Fit::Differs,
            (false, true) => Fit::Matches,
            (false, false) => fit(pattern, text),
        };
        match fit {
            Fit::NoneLater => return Step::Ended,
            Fit::NoneBefore(start, end) => self.leap_to(start, end),
            Fit::Matches | Fit::Differs if self.batch.is_empty() && !is_behind && !self.is_on_list => {
                self.leap_to(text, b"\0");
            }
            Fit::Matches | Fit::Differs => {}
        }
        if fit == Fit::Matches {
            return Step::Candidate(id);
        }
        self.misses += 1;
        Step::Missed
    }

    fn leap_to(&mut self, start: &[u8], end: &[u8]) {
        self.from.clear();
        self.from.extend_from_slice(start);
        self.from.extend_from_slice(end);
    }

    fn fetch(&mut self, index: &Index, subjects: &Chunks, pattern: &[u8]) {
        if self.misses >= MISSES_TOLERATED {
            let (list, len) = self.list.get_or_insert_with(|| index.shortest_list(pattern));
            if self.misses >= *len {
                self.is_on_list = true;
                return self.batch.extend(index.take_from(list, BATCH_LEN_MAX).rev());
            }
        }
        self.batch.extend(index.texts_from(subjects, &self.from).iter().take(BATCH_LEN_MAX).rev().copied());
    }
}

/// How a subject compares with a pattern, and what that implies for the subjects after it in text order.
#[derive(Debug, Clone, Copy, PartialEq)]
enum Fit<'a> {
    /// The subject matches, unless it has an empty token.
    Matches,
    Differs,
    /// The subject does not match, and nor does any before the concatenation of these two parts.
    NoneBefore(&'a [u8], &'a [u8]),
    NoneLater,
}

fn fit<'a>(mut pattern: &'a [u8], text: &'a [u8]) -> Fit<'a> {
    // `/` is the byte after `.`, so this skips every subject that continues from that dot.
    let beyond = |dot: usize| Fit::NoneBefore(&text[..dot], b"/");
    let mut start = 0;
    loop {
        let (literal, wildcards) = pattern.split_at(literal_prefix(pattern).len());
        let rest = &text[start..];
        if wildcards.is_empty() && rest == literal {
            return Fit::Matches;
        } else if rest < literal {
            return Fit::NoneBefore(&text[..start], literal);
        } else if wildcards.is_empty() || !rest.starts_with(literal) {
            return start.checked_sub(1).map_or(Fit::NoneLater, beyond);
        }
        let end = start + literal.len() + first_token(&rest[literal.len()..]).len();
        match (wildcards, end == text.len()) {
            (b">", _) | (b"*", true) => return Fit::Matches,
            (b"*", false) => return beyond(end),
            (_, true) => return Fit::Differs,
            (_, false) => (pattern, start) = (&wildcards[2..], end + 1),
        }
    }
}

/// Returns the part of the pattern before its first wildcard, including the dot.
pub fn literal_prefix(pattern: &[u8]) -> &[u8] {
    let len: usize = tokens(pattern).take_while(|token| !is_wildcard(token)).map(|token| token.len() + 1).sum();
    &pattern[..len.min(pattern.len())]
}

/// If the pattern is a literal prefix followed by `>`, returns that prefix.
pub fn prefix_of_all(pattern: &[u8]) -> Option<&[u8]> {
    let prefix = literal_prefix(pattern);
    (pattern[prefix.len()..] == *b">").then_some(prefix)
}
