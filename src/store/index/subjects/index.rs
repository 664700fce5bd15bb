//! Narrows a pattern down to the subjects that may match it. It takes under 50 bytes per subject, however long the
//! subject is.
//!
//! One tree has the ids in the order of their texts, so the subjects under a literal prefix lie together. The other
//! lists them by single tokens and by depth, for patterns whose selective part comes after a wildcard. Neither tree
//! stores any text.

use std::hash::BuildHasher;
use std::ops::Range;

use foldhash::fast::FixedState;

use super::slots::{Chunks, SubjectId};
use super::tree::Tree;
use crate::subject::{is_wildcard, tokens};

/// Subjects are listed by their tokens at these positions, counted from 0, and by their last token.
const LISTED_PLACES: Range<usize> = 1..4;
/// Deeper subjects are listed as if they had this many tokens.
const DEPTH_MAX: usize = 14;
const DEPTH_SHIFT: u32 = 60;
const ID_BITS: u32 = 32;

/// One subject's entry in one list. From the highest bits down, it holds the subject's depth (0 unless the list is of
/// last tokens), the hash of a token and its position, and the subject's id.
pub type Posting = u64;

pub struct Index {
    by_text: Tree<SubjectId>,
    by_token: Tree<Posting>,
}

impl Index {
    /// Builds the index of the subjects that have messages. Sorting them is much quicker than inserting each.
    pub fn of(subjects: &Chunks) -> Self {
        let all = || {
            let subjects = (0..subjects.slots()).map(SubjectId).filter_map(|id| Some((id, subjects.get(id)?)));
            subjects.filter(|(_, subject)| subject.count > 0).map(|(id, subject)| (id, &subject.text[..]))
        };
        let mut postings = Vec::new();
        all().for_each(|(id, text)| for_each_posting(id, text, |posting| postings.push(posting)));
        postings.sort_unstable();
        let by_token = Tree::from_sorted(postings.into_iter());

        // The eight bytes after the prefix that all subjects share settle most comparisons, without reading the texts.
        let shared_len = all().map(|(_, text)| text).reduce(shared_prefix).map_or(0, <[u8]>::len);
        let mut ids: Vec<_> = all().map(|(id, text)| (leading_bytes(&text[shared_len..]), id)).collect();
        ids.sort_unstable_by(|a, b| a.0.cmp(&b.0).then_with(|| text_key(subjects, a.1).cmp(&text_key(subjects, b.1))));
        Self { by_text: Tree::from_sorted(ids.into_iter().map(|(_, id)| id)), by_token }
    }

    pub fn insert(&mut self, subjects: &Chunks, id: SubjectId) {
        let key = text_key(subjects, id);
        self.by_text.insert(id, |other| text_key(subjects, other) < key);
        for_each_posting(id, key.0, |posting| self.by_token.insert(posting, |other| other < posting));
    }

    /// The subject must still be in its slot.
    pub fn remove(&mut self, subjects: &Chunks, id: SubjectId) {
        let key = text_key(subjects, id);
        self.by_text.remove(id, |other| text_key(subjects, other) < key);
        for_each_posting(id, key.0, |posting| _ = self.by_token.remove(posting, |other| other < posting));
    }

    /// Returns the first subject whose text is at least `from`, and some that follow it.
    pub fn texts_from(&self, subjects: &Chunks, from: &[u8]) -> &[SubjectId] {
        self.by_text.run_at(self.by_text.rank(|id| subjects.text(id) < from))
    }

    /// Returns the ranks, in the order of texts, of the subjects that start with `prefix`.
    pub fn ranks_under(&self, subjects: &Chunks, prefix: &[u8]) -> Range<usize> {
        let is_before_end = |text: &[u8]| text < prefix || text.starts_with(prefix);
        self.by_text.rank(|id| subjects.text(id) < prefix)..self.by_text.rank(|id| is_before_end(subjects.text(id)))
    }

    pub fn id_at(&self, rank: usize) -> Option<SubjectId> {
        self.by_text.run_at(rank).first().copied()
    }

    /// Returns the shortest list that contains every match of the pattern, and its length.
    pub fn shortest_list(&self, pattern: &[u8]) -> (Range<Posting>, usize) {
        let (depth, last) = (tokens(pattern).count(), tokens(pattern).last().unwrap_or_default());
        let of_token = |list: Posting| list..list + (1 << ID_BITS);
        let of_end = match last {
            b">" => of_depth(depth)..Posting::MAX,
            b"*" => of_depth(depth)..of_depth(depth) + (1 << DEPTH_SHIFT),
            _ => of_token(of_depth(depth) | of_place(depth - 1, last)),
        };
        let literals = listed_tokens(pattern, depth).filter(|(_, token)| !is_wildcard(token));
        let rank = |bound: Posting| self.by_token.rank(|posting| posting < bound);
        let with_len = |list: Range<Posting>| (list.clone(), rank(list.end) - rank(list.start));
        let others = literals.map(|(place, token)| with_len(of_token(of_place(place, token))));
        others.fold(with_len(of_end), |shortest, other| if other.1 < shortest.1 { other } else { shortest })
    }

    /// Takes up to `len_max` subjects off the front of a list. Returns none only if the list is exhausted.
    pub fn take_from(&self, list: &mut Range<Posting>, len_max: usize) -> impl DoubleEndedIterator<Item = SubjectId> {
        let run = self.by_token.run_at(self.by_token.rank(|posting| posting < list.start));
        let run = &run[..run.partition_point(|&posting| posting < list.end).min(len_max)];
        list.start = run.last().map_or(list.end, |last| last + 1);
        run.iter().map(|&posting| SubjectId(posting as u32))
    }

    /// Spare capacity and branch nodes add about a sixth to the size of the items.
    pub fn memory_bytes(&self) -> usize {
        (self.by_text.len() * size_of::<SubjectId>() + self.by_token.len() * size_of::<Posting>()) * 7 / 6
    }
}

/// The key that orders subjects. The id breaks ties, which only a forged checkpoint can cause.
#[inline]
fn text_key(subjects: &Chunks, id: SubjectId) -> (&[u8], u32) {
    (subjects.text(id), id.0)
}

fn shared_prefix<'a>(one: &'a [u8], other: &'a [u8]) -> &'a [u8] {
    if other.starts_with(one) { one } else { &one[..one.iter().zip(other).take_while(|(a, b)| a == b).count()] }
}

/// Returns a number that sorts as the text's first eight bytes do.
fn leading_bytes(text: &[u8]) -> u64 {
    let (mut bytes, len) = ([0; 8], text.len().min(8));
    bytes[..len].copy_from_slice(&text[..len]);
    u64::from_be_bytes(bytes)
}

fn for_each_posting(id: SubjectId, text: &[u8], mut visit: impl FnMut(Posting)) {
    let depth = memchr::memchr_iter(b'.', text).count() + 1;
    let last = &text[memchr::memrchr(b'.', text).map_or(0, |dot| dot + 1)..];
    listed_tokens(text, depth).for_each(|(place, token)| visit(of_place(place, token) | Posting::from(id.0)));
    visit(of_depth(depth) | of_place(depth - 1, last) | Posting::from(id.0));
}

/// The tokens at [`LISTED_PLACES`], with their positions. The last token is left out.
fn listed_tokens(text: &[u8], depth: usize) -> impl Iterator<Item = (usize, &[u8])> {
    tokens(text).enumerate().take(LISTED_PLACES.end.min(depth - 1)).skip(LISTED_PLACES.start)
}

fn of_depth(depth: usize) -> Posting {
    (depth.min(DEPTH_MAX) as u64) << DEPTH_SHIFT
}

/// The posting bits for a token at a position. A collision only makes a list less selective, so the hash needs no
/// secret key. A fixed key also lets a simulation replay from its seed.
fn of_place(place: usize, token: &[u8]) -> Posting {
    FixedState::default().hash_one((place, token)) >> (u64::BITS - DEPTH_SHIFT + ID_BITS) << ID_BITS
}
