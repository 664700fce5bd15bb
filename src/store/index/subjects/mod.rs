//! The subjects of a stream's messages. Each has a numeric id, which records and indexes use instead of the text.
//!
//! A subject takes under 150 bytes besides its text, and frees them when it is removed. A literal is found by its hash,
//! and the matches of a wildcard through an [`Index`].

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

/// With fewer slots than this, trying every subject is quicker than keeping an index.
const INDEXED_SLOTS_MIN: u32 = 128;
/// The most ids that `emptied` keeps room for.
const EMPTIED_KEPT_MAX: usize = 1024;

#[derive(Default)]
pub struct Subjects {
    slots: Slots,
    by_text: Table<SubjectId>,
    /// Indexes the subjects that have messages. It is `None` during recovery, and while there are few slots.
    index: Option<Index>,
    /// Subjects whose count has reached 0 since `release_emptied`.
    emptied: Vec<SubjectId>,
    /// The number of subjects that have messages.
    count: u64,
    text_bytes: u64,
    /// The heap memory of texts that are too long to be stored inline.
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

    /// The number of slots. Every id is below it.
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

    /// Returns a subject's text, which is empty for a vacant slot.
    #[inline]
    pub fn text(&self, id: SubjectId) -> &[u8] {
        self.slots.all().text(id)
    }

    /// Finds a subject by its text. The subject may have no messages.
    #[inline]
    pub fn find(&self, text: &[u8]) -> Option<SubjectId> {
        self.by_text.find(self.by_text.hash(text), |id| short_bytes::equal(self.text(id), text))
    }

    #[inline]
    pub fn hash(&self, text: &[u8]) -> Hashed {
        self.by_text.hash(text)
    }

    /// Returns the subject that most likely has this hash, without comparing any text.
    #[inline]
    pub fn guess(&self, hash: Hashed) -> Option<&Subject> {
        self.get(self.by_text.find(hash, |_| true)?)
    }

    /// Returns the ranks of the filter's subjects in the order of texts, if they are contiguous and there is an index.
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

    /// Gives a new subject an id. The caller must then add a message to it.
    pub fn insert(&mut self, text: &[u8]) -> SubjectId {
        let id = self.slots.lowest_vacant();
        self.insert_at(id, Subject { text: SmallVec::from_slice(text), ..Subject::default() });
        self.ensure_index();
        id
    }

    /// Puts a new subject in a vacant slot. Recovery calls this directly, and `ensure_index` once at its end.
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

    /// Counts a subject's new message. Returns an upper bound on the sequence of its previous one.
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

    /// Counts a message's removal, given the `previous` that `add_message` returned for it. Returns whether its subject
    /// left the index.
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

    /// Whether so many subjects await `release_emptied` that any more would make that call slow.
    #[inline]
    pub fn has_many_emptied(&self) -> bool {
        self.emptied.len() >= EMPTIED_KEPT_MAX
    }

    /// Frees the ids of subjects with no messages. Call it once the removals are in the log, so that a replay finds
    /// each id free before it is reused.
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
