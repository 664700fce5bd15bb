//! The subjects that a stream's messages have, each under a number that records and indexes use in its place.
//!
//! A subject takes under 150 bytes besides its text, and gives them back when it goes. A literal is found by its hash, and
//! the matches of a wildcard through an [`Index`].

mod index;
mod pass;
mod slots;
mod tree;
mod walk;

use std::ops::Range;

use smallvec::SmallVec;

use self::index::Index;
pub use self::pass::SubjectPass;
use self::slots::Slots;
pub use self::slots::{Chunks, Subject, SubjectId};
use super::table::{Hashed, Table};
use crate::base::ids::StreamSeq;
use crate::base::short_bytes;
use crate::store::filter::Filter;
use crate::store::index::ALLOCATION_OVERHEAD_BYTES;

/// Fewer subjects are quicker to try in turn than to keep in an index.
const INDEXED_SLOTS_MIN: u32 = 128;
/// The most ids that `emptied` keeps room for.
const EMPTIED_KEPT_MAX: usize = 1024;

#[derive(Default)]
pub struct Subjects {
    slots: Slots,
    by_text: Table<SubjectId>,
    /// Of those that have messages. There is none during recovery, and while there are few slots.
    index: Option<Index>,
    /// Subjects whose count has reached 0 since `release_emptied`.
    emptied: Vec<SubjectId>,
    /// Those that have messages.
    count: u64,
    text_bytes: u64,
    /// What the texts take that are too long for their slots.
    spilled_bytes: usize,
}

impl Subjects {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn text_bytes(&self) -> u64 {
        self.text_bytes
    }

    pub fn memory_bytes(&self) -> usize {
        let index_bytes = self.index.as_ref().map_or(0, Index::memory_bytes);
        self.slots.memory_bytes() + self.spilled_bytes + self.by_text.memory_bytes() + index_bytes
    }

    /// Every id is below this.
    pub fn slots(&self) -> u32 {
        self.slots.all().slots()
    }

    #[inline]
    pub fn get(&self, id: SubjectId) -> Option<&Subject> {
        self.slots.all().get(id)
    }

    #[inline]
    pub fn get_mut(&mut self, id: SubjectId) -> Option<&mut Subject> {
        self.slots.get_mut(id)
    }

    /// It is empty for a vacant slot.
    #[inline]
    pub fn text(&self, id: SubjectId) -> &[u8] {
        self.slots.all().text(id)
    }

    /// It may have no messages.
    #[inline]
    pub fn find(&self, text: &[u8]) -> Option<SubjectId> {
        self.by_text.find(self.by_text.hash(text), |id| short_bytes::equal(self.text(id), text))
    }

    #[inline]
    pub fn hash(&self, text: &[u8]) -> Hashed {
        self.by_text.hash(text)
    }

    /// Most likely the subject that has this hash. It reads nothing of it.
    #[inline]
    pub fn guess(&self, hash: Hashed) -> Option<&Subject> {
        self.get(self.by_text.find(hash, |_| true)?)
    }

    /// Where the filter's subjects stand in the order of all texts, if they stand together and that order is kept.
    pub fn ranks_of(&self, filter: &Filter) -> Option<Range<usize>> {
        match filter.patterns() {
            [] => self.ranks_under(b""),
            [pattern] => self.ranks_under(walk::prefix_of_all(pattern)?),
            _ => None,
        }
    }

    fn ranks_under(&self, prefix: &[u8]) -> Option<Range<usize>> {
        self.index.as_ref().map(|index| index.ranks_under(self.slots.all(), prefix))
    }

    pub fn id_at(&self, rank: usize) -> Option<SubjectId> {
        self.index.as_ref()?.id_at(rank)
    }

    /// Gives a new subject an id. A message must follow.
    pub fn insert(&mut self, text: &[u8]) -> SubjectId {
        let id = self.slots.lowest_vacant();
        self.insert_at(id, Subject { text: SmallVec::from_slice(text), ..Subject::default() });
        self.ensure_index();
        id
    }

    /// For recovery, which ends with `ensure_index`. The slot must be vacant and the text new.
    pub fn insert_at(&mut self, id: SubjectId, mut subject: Subject) {
        // A `SmallVec` that is converted from a slice rounds its capacity up to a power of two.
        subject.text.shrink_to_fit();
        self.by_text.insert(self.by_text.hash(&subject.text), id);
        self.count += u64::from(subject.count > 0);
        self.text_bytes += subject.text.len() as u64;
        self.spilled_bytes += spilled_bytes(&subject);
        self.slots.insert(id, subject);
    }

    /// Makes sure that the slot exists.
    pub fn grow_to(&mut self, id: SubjectId) {
        self.slots.grow_to(id);
    }

    pub fn ensure_index(&mut self) {
        if self.index.is_none() && self.slots() >= INDEXED_SLOTS_MIN {
            self.index = Some(Index::of(self.slots.all()));
        }
    }

    /// Returns a bound on the subject's previous message.
    #[inline]
    pub fn add_message(&mut self, id: SubjectId, seq: StreamSeq) -> StreamSeq {
        let subject = self.get_mut(id).expect("the caller found or inserted it");
        subject.count += 1;
        if subject.count > 1 {
            return std::mem::replace(&mut subject.last, seq);
        }
        (subject.first, subject.last) = (seq, seq);
        self.count += 1;
        if let Some(index) = &mut self.index {
            index.insert(self.slots.all(), id);
        }
        StreamSeq::NONE
    }

    /// `previous` is what `add_message` returned for it. Returns whether the subject left the index.
    #[inline]
    pub fn remove_message(&mut self, id: SubjectId, seq: StreamSeq, previous: StreamSeq) -> bool {
        let Some(subject) = self.get_mut(id).filter(|subject| subject.count > 0) else { return false };
        subject.count -= 1;
        if subject.first == seq {
            subject.first = seq.next();
        }
        if subject.last == seq {
            subject.last = previous;
        }
        if subject.count > 0 {
            return false;
        }
        self.count -= 1;
        self.emptied.push(id);
        let Some(index) = &mut self.index else { return false };
        index.remove(self.slots.all(), id);
        true
    }

    /// Lowers a count that still includes messages which were lost.
    pub fn correct_count(&mut self, id: SubjectId, count: u64) {
        if self.get(id).is_some_and(|subject| subject.count > count) {
            self.get_mut(id).expect("it was just seen").count = count + 1;
            self.remove_message(id, StreamSeq::NONE, StreamSeq::NONE);
        }
    }

    /// Whether so many wait for `release_emptied` that any more would make it a long step.
    #[inline]
    pub fn has_many_emptied(&self) -> bool {
        self.emptied.len() >= EMPTIED_KEPT_MAX
    }

    /// Call once the removals are in the log, so that a replay finds each id free before it is used again.
    pub fn release_emptied(&mut self) {
        while let Some(id) = self.emptied.pop() {
            if self.get(id).is_some_and(|subject| subject.count == 0)
                && let Some(subject) = self.slots.remove(id)
            {
                self.by_text.remove(self.by_text.hash(&subject.text), id);
                self.text_bytes -= subject.text.len() as u64;
                self.spilled_bytes -= spilled_bytes(&subject);
            }
        }
        self.emptied.shrink_to(EMPTIED_KEPT_MAX);
    }

    pub fn snapshot(&self) -> Chunks {
        self.slots.all().clone()
    }
}

fn spilled_bytes(subject: &Subject) -> usize {
    if subject.text.spilled() { subject.text.len() + ALLOCATION_OVERHEAD_BYTES } else { 0 }
}
