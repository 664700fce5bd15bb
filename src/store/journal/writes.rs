//! Gathers entries into the writes of one journal file, and confirms them in order.
//!
//! A write does not wait for the one before it. Its commits are confirmed only once all earlier writes are durable too,
//! since recovery stops at the first that is missing.

use std::collections::VecDeque;

use super::file::{JournalWrite, PageBuffer, UNDER_WAY_MAX};
use super::format::{self, COPY_BYTES_MAX, ENTRY_OVERHEAD_BYTES, Entry, HEADER_BYTES, Header, JournalId};
use super::holds::{Position, Writer};
use super::ring::Ring;
use crate::base::time::SteadyTime;
use crate::store::disk::PAGE_BYTES;
use crate::store::log::Receipt;

/// With less room for entries than this, a write with none is worth the space that it frees.
const ROOM_BYTES_ENOUGH: usize = 32 << 10;

struct UnderWay {
    needed_from: u64,
    /// How many of the receipts are for this write.
    receipts: usize,
    is_done: bool,
}

pub struct Writes {
    pub id: JournalId,
    pub ring: Ring,
    /// After the disk has refused to extend the file, the earliest time to ask again.
    pub extend_at: SteadyTime,
    /// The entries of the next write.
    entries: Vec<u8>,
    /// One for each entry that has not been confirmed, oldest first.
    receipts: VecDeque<(Writer, Receipt)>,
    gathered_count: usize,
    under_way: VecDeque<UnderWay>,
    spare: Vec<PageBuffer>,
}

impl Writes {
    pub fn new(id: JournalId, file_bytes: u32) -> Self {
        let (entries, receipts, under_way, spare) = Default::default();
        Self {
            id,
            ring: Ring::new(file_bytes),
            extend_at: SteadyTime::ZERO,
            entries,
            receipts,
            gathered_count: 0,
            under_way,
            spare,
        }
    }

    /// Where the next write will be.
    #[inline]
    pub fn position(&self) -> Position {
        Position { write_number: self.ring.next_number(), bytes: self.ring.written_bytes() }
    }

    /// The most bytes that the next entry may have. It leaves room for one more write, which may be needed to free any.
    #[inline]
    pub fn room_bytes(&self) -> usize {
        let copy_bytes = (self.ring.room_bytes() as usize / 2).saturating_sub(2 * PAGE_BYTES).min(COPY_BYTES_MAX);
        copy_bytes.saturating_sub(HEADER_BYTES + self.entries.len() + ENTRY_OVERHEAD_BYTES)
    }

    #[inline]
    pub fn push(&mut self, writer: Writer, entry: Entry<'_>, receipt: Receipt) {
        entry.write(&mut self.entries);
        self.receipts.push_back((writer, receipt));
        self.gathered_count += 1;
    }

    /// `oldest_held` is the oldest write that some stream relies on.
    pub fn poll_write(&mut self, oldest_held: Option<Position>) -> Option<JournalWrite> {
        let number = self.ring.next_number();
        let needed_from = oldest_held.map_or(number, |held| held.write_number);
        // Space is free only once a durable write says so. Otherwise recovery would report its reuse as damage.
        let frees_space = || {
            self.under_way.is_empty()
                && self.room_bytes() < ROOM_BYTES_ENOUGH
                && needed_from > self.ring.first_number()
                && self.ring.room_bytes() as usize >= format::stored_len(0)
        };
        if self.under_way.len() == UNDER_WAY_MAX || self.entries.is_empty() && !frees_space() {
            return None;
        }
        let synced_before = number - self.under_way.len() as u64;
        let header = Header { file_bytes: self.ring.file_bytes(), number, synced_before, needed_from };
        let (len, mut buffer) = (format::stored_len(self.entries.len()), self.spare.pop().unwrap_or_default());
        format::encode(self.id, header, &self.entries, buffer.resized(len));
        self.entries.clear();
        let receipts = std::mem::take(&mut self.gathered_count);
        self.under_way.push_back(UnderWay { needed_from, receipts, is_done: false });
        Some(JournalWrite { id: self.id, number, offset: self.ring.take(len as u32), buffer })
    }

    /// Takes back a write that is durable, and passes on the receipts that are now due.
    pub fn handle_written(&mut self, write: JournalWrite, mut confirm: impl FnMut(Writer, Receipt)) {
        let first_number = self.ring.next_number() - self.under_way.len() as u64;
        self.under_way[(write.number - first_number) as usize].is_done = true;
        self.spare.push(write.buffer);
        while let Some(&UnderWay { needed_from, receipts, is_done: true }) = self.under_way.front() {
            self.under_way.pop_front();
            self.ring.free_before(needed_from);
            self.receipts.drain(..receipts).for_each(|(writer, receipt)| confirm(writer, receipt));
        }
    }
}
