//! A store's messages as they were at one moment, for another thread to read while the store goes on changing.
//!
//! Only an erasure reaches back: a file stream's erased message reads as a damaged one. A view shares the store's tables
//! and buffers, and the store keeps the files that it needs until [`Store::thaw`].

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use crate::base::ids::StreamSeq;
use crate::base::time::{SECOND, SteadyTime};
use crate::store::Files;
use crate::store::index::block::Block;
use crate::store::index::dedup::DedupSnapshot;
use crate::store::maintenance::checkpoint::Head;
use crate::store::memory::MemorySegments;
use crate::store::record::{HEADER_BYTES, Stored};
use crate::store::{Access, CommitId, Disk, Medium, Store, Wait};

/// What a view of files keeps of what it has read.
const CACHE_BYTES_MAX: usize = 1 << 20;
/// Rounds of reads that one message may take. A bad sector counts as damage well within them.
const ROUNDS_MAX: usize = 32;

pub struct Frozen {
    source: Source,
    /// The view may be read once this commit is done.
    pub commit: CommitId,
    pub ids: DedupSnapshot,
    pub last_id: Vec<u8>,
}

enum Source {
    /// Each is let go once it has been read.
    MemorySegments(VecDeque<FrozenSegment>),
    /// A store that only ever reads, its next sequence, and a clock that makes its retries due.
    Files(Box<Store>, StreamSeq, SteadyTime),
}

struct FrozenSegment {
    bytes: Arc<Vec<u8>>,
    blocks: Arc<VecDeque<Block>>,
}

/// What a view holds at one sequence.
pub enum FrozenMessage<'a> {
    Message(Stored<'a>),
    /// It is damaged, or has been erased since.
    Unreadable(StreamSeq),
}

impl Store {
    /// Its cost follows the number of segments.
    pub fn freeze(&mut self, now: SteadyTime) -> Result<Frozen, Wait> {
        if self.is_in_group() {
            return Err(Wait);
        }
        self.close_block();
        let (commit, segments) = (self.commit(now, false), self.index.segments.clone());
        let source = match &mut self.medium {
            Medium::Memory(memory) => {
                let memory =
                    segments.into_iter().map(|it| FrozenSegment { bytes: memory.share(it.id), blocks: it.blocks });
                Source::MemorySegments(memory.collect())
            }
            Medium::Files(files) => {
                let (seed, offset, next_number) = (files.seed, files.log.end(), files.space.next_number);
                files.maintenance.held_below = next_number;
                let (last_id, notes) = Default::default();
                let head = Head { seed, offset, next_number, totals: self.totals, last_id, segments, notes };
                let view = Self::new(Medium::Files(Box::new(Files::new(files.folder, &head))), head.segments);
                Source::Files(Box::new(Self { totals: self.totals, ..view }), StreamSeq::NONE, now)
            }
        };
        Ok(Frozen { source, commit, ids: self.ids.snapshot(), last_id: self.last_id.clone() })
    }

    /// Call once no view will be read again.
    pub fn thaw(&mut self) {
        if let Some(files) = self.files_mut() {
            files.maintenance.held_below = 0;
            files.maintenance.review_soon();
        }
    }

    /// Reads the first message from `next` on, which it moves. `None` is the end.
    fn show_next(
        &self,
        next: &mut StreamSeq,
        see: &mut impl FnMut(FrozenMessage<'_>) -> bool,
    ) -> Result<Option<bool>, Wait> {
        let Some(found) = self.first_from(*next)? else { return Ok(None) };
        let stored = self.read(&found, Access::InOrder)?;
        *next = found.entry.seq.next();
        Ok(Some(see(stored.map_or(FrozenMessage::Unreadable(found.entry.seq), FrozenMessage::Message))))
    }
}

impl Frozen {
    /// Shows `see` the next messages until it says that it has had enough, or a little beyond. Returns whether there
    /// are no more. It blocks.
    pub fn read(&mut self, disk: &dyn Disk, mut see: impl FnMut(FrozenMessage<'_>) -> bool) -> io::Result<bool> {
        let (store, next, now) = match &mut self.source {
            Source::Files(store, next, now) => (store, next, now),
            Source::MemorySegments(memory) => {
                while memory.pop_front().is_some_and(|segment| !segment.show(&mut see)) {}
                return Ok(memory.is_empty());
            }
        };
        let mut rounds = 0;
        while rounds < ROUNDS_MAX {
            match store.show_next(next, &mut see) {
                Ok(None) => return Ok(true),
                Ok(Some(true)) => return Ok(false),
                Ok(Some(false)) => rounds = 0,
                Err(Wait) => {
                    (rounds, *now) = (rounds + 1, *now + SECOND);
                    store.run_reads(disk, *now, CACHE_BYTES_MAX);
                }
            }
        }
        Err(io::Error::other(format!("the messages from sequence {} on cannot be read", next.0)))
    }

    /// Messages so far that were lost together with their index, and so were never shown.
    pub fn lost_count(&self) -> u64 {
        if let Source::Files(store, ..) = &self.source { store.lost().count } else { 0 }
    }
}

impl FrozenSegment {
    /// Returns whether `see` has had enough.
    fn show(&self, see: &mut impl FnMut(FrozenMessage<'_>) -> bool) -> bool {
        let mut has_enough = false;
        for block in self.blocks.iter() {
            let mut rest = &self.bytes[block.records.offset as usize..];
            for place in 0..block.count.into() {
                let record = rest.split_off(..MemorySegments::record_len(rest)).expect("a segment holds whole records");
                if block.is_live(place) {
                    has_enough |=
                        see(FrozenMessage::Message(Stored::read(&record[HEADER_BYTES..]).expect("it is whole")));
                }
            }
        }
        has_enough
    }
}
