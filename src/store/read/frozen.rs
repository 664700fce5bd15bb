//! A view of a store's messages at one moment, for another thread to read while the store keeps changing.
//!
//! Only an erasure affects an existing view: a file stream's erased message then reads as a damaged one. A view shares
//! the store's tables and buffers, and the store keeps the files that the view needs until [`Store::thaw`].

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

/// The size of a file view's own cache.
const CACHE_BYTES_MAX: usize = 1 << 20;
/// The most rounds of reads that one message may take. A bad sector counts as damage long before that.
const ROUNDS_MAX: usize = 32;

pub struct Frozen {
    source: Source,
    /// The view may be read once this commit is done.
    pub commit: CommitId,
    pub ids: DedupSnapshot,
    pub last_id: Vec<u8>,
}

enum Source {
    /// Each segment is dropped once it has been read.
    MemorySegments(VecDeque<FrozenSegment>),
    /// A read-only store, the next sequence to read, and a made-up clock that makes retries due.
    Files(Box<Store>, StreamSeq, SteadyTime),
}

struct FrozenSegment {
    bytes: Arc<Vec<u8>>,
    blocks: Arc<VecDeque<Block>>,
}

/// What a view holds at one sequence.
pub enum FrozenMessage<'a> {
    Message(Stored<'a>),
    /// The message is damaged, or has been erased since the view was taken.
    Unreadable(StreamSeq),
}

impl Store {
    /// Takes a view, in time proportional to the number of segments.
    pub fn freeze(&mut self, now: SteadyTime) -> Result<Frozen, Wait> {
        if self.is_in_group() {
            return Err(Wait);
        }
        self.close_block();
        let (commit, segments) = (self.flush(now, false), self.index.segments.clone());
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

    /// Lets the store delete and compact the files that views have held. Call it once no view will be read again.
    pub fn thaw(&mut self) {
        if let Some(files) = self.files_mut() {
            files.maintenance.held_below = 0;
            files.maintenance.review_soon();
        }
    }

    /// Passes the first message from `next` on to `see`, and moves `next` past it. Returns what `see` did, or `None` at
    /// the end.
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
    /// Passes the next messages to `see` until it returns `true`, and perhaps a few more. Returns whether the view is
    /// exhausted. Blocks.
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

    /// Counts the messages so far that were lost together with their index, and so were never passed to `see`.
    pub fn lost_count(&self) -> u64 {
        if let Source::Files(store, ..) = &self.source { store.lost().count } else { 0 }
    }
}

impl FrozenSegment {
    /// Passes every message of the segment to `see`, and returns whether it has had enough.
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
