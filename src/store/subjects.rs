//! The subjects that a stream's messages have, each under a number that records and indexes use in its place.
//!
//! A snapshot costs a pointer per 256 subjects: chunks are shared, and copied when they next change.

use std::sync::Arc;

use smallvec::SmallVec;

use super::table::{Hashed, Table};
use crate::ids::StreamSeq;
use crate::short_bytes;

const CHUNK_SUBJECTS: usize = 256;

/// Reused once its subject has no messages and the log says so.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct SubjectId(pub u32);

impl SubjectId {
    /// Stands in an index for a record that could not be read.
    pub const UNKNOWN: Self = Self(u32::MAX);
    /// Subjects in one stream. A publish to one more is refused.
    pub const COUNT_MAX: u32 = 1 << 30;
}

#[derive(Debug, Clone, Default)]
pub struct Subject {
    /// Empty in a vacant slot.
    pub text: SmallVec<[u8; 24]>,
    pub count: u64,
    /// Its messages lie between these two. They are bounds: a removal leaves them loose, and a search tightens them.
    pub first: StreamSeq,
    pub last: StreamSeq,
}

pub type Chunks = Vec<Arc<Vec<Subject>>>;

#[derive(Default)]
pub struct Subjects {
    chunks: Chunks,
    by_text: Table<SubjectId>,
    vacant: Vec<SubjectId>,
    /// Subjects whose count has reached 0 since `release_emptied`.
    emptied: Vec<SubjectId>,
    /// Those that have messages.
    count: u64,
    text_bytes: u64,
}

impl Subjects {
    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn text_bytes(&self) -> u64 {
        self.text_bytes
    }

    /// Every id is below this.
    pub fn slots(&self) -> u32 {
        self.chunks.last().map_or(0, |last| (self.chunks.len() - 1) * CHUNK_SUBJECTS + last.len()) as u32
    }

    #[inline]
    pub fn get(&self, id: SubjectId) -> Option<&Subject> {
        self.chunks.get(id.0 as usize / CHUNK_SUBJECTS)?.get(id.0 as usize % CHUNK_SUBJECTS)
    }

    #[inline]
    pub fn get_mut(&mut self, id: SubjectId) -> Option<&mut Subject> {
        Arc::make_mut(self.chunks.get_mut(id.0 as usize / CHUNK_SUBJECTS)?).get_mut(id.0 as usize % CHUNK_SUBJECTS)
    }

    #[inline]
    pub fn text(&self, id: SubjectId) -> &[u8] {
        self.get(id).map_or(&[], |subject| &subject.text)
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

    /// Gives a new subject an id. A message must follow.
    pub fn insert(&mut self, text: &[u8]) -> SubjectId {
        let id = self.vacant.pop().unwrap_or(SubjectId(self.slots()));
        self.insert_at(id, Subject { text: text.into(), ..Subject::default() });
        id
    }

    /// For recovery, which ends with `list_vacant`. The slot must be vacant and the text new.
    pub fn insert_at(&mut self, id: SubjectId, subject: Subject) {
        self.grow_to(id);
        self.by_text.insert(self.by_text.hash(&subject.text), id);
        self.count += u64::from(subject.count > 0);
        self.text_bytes += subject.text.len() as u64;
        *self.get_mut(id).expect("it was just made") = subject;
    }

    /// Makes sure that the slot exists.
    pub fn grow_to(&mut self, id: SubjectId) {
        while self.slots() <= id.0 {
            match self.chunks.last_mut().filter(|last| last.len() < CHUNK_SUBJECTS) {
                Some(last) => Arc::make_mut(last).push(Subject::default()),
                None => self.chunks.push(Arc::default()),
            }
        }
    }

    pub fn list_vacant(&mut self) {
        self.vacant = (0..self.slots()).rev().map(SubjectId).filter(|&id| self.text(id).is_empty()).collect();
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
        StreamSeq::NONE
    }

    /// `previous` is what `add_message` returned for it.
    #[inline]
    pub fn remove_message(&mut self, id: SubjectId, seq: StreamSeq, previous: StreamSeq) {
        let Some(subject) = self.get_mut(id).filter(|subject| subject.count > 0) else { return };
        subject.count -= 1;
        if subject.first == seq {
            subject.first = seq.next();
        }
        if subject.last == seq {
            subject.last = previous;
        }
        if subject.count == 0 {
            self.count -= 1;
            self.emptied.push(id);
        }
    }

    /// Lowers a count that still includes messages which were lost.
    pub fn correct_count(&mut self, id: SubjectId, count: u64) {
        if self.get(id).is_some_and(|subject| subject.count > count) {
            self.get_mut(id).expect("it was just seen").count = count + 1;
            self.remove_message(id, StreamSeq::NONE, StreamSeq::NONE);
        }
    }

    /// Call once the removals are in the log, so that a replay finds each id free before it is used again.
    pub fn release_emptied(&mut self) {
        while let Some(id) = self.emptied.pop() {
            if self.get(id).is_some_and(|subject| subject.count == 0 && !subject.text.is_empty()) {
                let text = std::mem::take(&mut self.get_mut(id).expect("it was just seen").text);
                self.by_text.remove(self.by_text.hash(&text), id);
                self.text_bytes -= text.len() as u64;
                self.vacant.push(id);
            }
        }
    }

    pub fn snapshot(&self) -> Chunks {
        self.chunks.clone()
    }
}
