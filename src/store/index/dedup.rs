//! The ids of recent messages, including messages that have been removed. Memory is freed as the ids expire.
//!
//! Ids lie in a queue of chunks, oldest first, and a table finds them by hash.

use std::collections::VecDeque;
use std::sync::Arc;

use super::table::Table;
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;

/// A chunk takes no further id once it holds this much, so an id's offset fits in 16 bits.
const CHUNK_BYTES: usize = 60 << 10;
const FIELDS_BYTES: usize = 18;

#[derive(Clone, Copy, Default, PartialEq)]
struct Position {
    /// The chunk's number. Numbers rise with each chunk, and wrap around.
    chunk: u32,
    offset: u16,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct MessageId<'a> {
    pub time: Timestamp,
    pub seq: StreamSeq,
    /// At most `u16::MAX` bytes.
    pub id: &'a [u8],
}

impl<'a> MessageId<'a> {
    pub fn write(&self, out: &mut Vec<u8>) {
        out.extend_from_slice(&self.time.0.to_le_bytes());
        out.extend_from_slice(&self.seq.0.to_le_bytes());
        out.extend_from_slice(&(self.id.len() as u16).to_le_bytes());
        out.extend_from_slice(self.id);
    }

    #[inline]
    pub fn read(bytes: &'a [u8]) -> Option<Self> {
        let (time, rest) = bytes.split_first_chunk()?;
        let (seq, rest) = rest.split_first_chunk()?;
        let (len, rest) = rest.split_first_chunk()?;
        let id = rest.get(..u16::from_le_bytes(*len).into())?;
        Some(Self { time: Timestamp(i64::from_le_bytes(*time)), seq: StreamSeq(u64::from_le_bytes(*seq)), id })
    }

    pub fn encoded_len(&self) -> usize {
        FIELDS_BYTES + self.id.len()
    }
}

#[derive(Default)]
pub struct Dedup {
    full: VecDeque<Arc<Vec<u8>>>,
    full_capacity: usize,
    /// The chunk that takes new ids. It follows the full ones.
    open: Vec<u8>,
    oldest: Position,
    by_id: Table<Position>,
    bytes: u64,
}

/// The ids at one moment. It shares the full chunks with the live table.
pub struct DedupSnapshot {
    chunks: Vec<Arc<Vec<u8>>>,
    start: usize,
}

impl DedupSnapshot {
    /// Each piece holds whole ids, as [`MessageId::write`] lays them out.
    pub fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let mut start = self.start;
        self.chunks.iter().map(move |chunk| &chunk[std::mem::take(&mut start)..])
    }
}

impl Dedup {
    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    pub fn memory_bytes(&self) -> usize {
        self.full_capacity + self.open.capacity() + self.by_id.memory_bytes()
    }

    #[inline]
    fn chunk(&self, position: Position) -> &[u8] {
        self.full.get(position.chunk.wrapping_sub(self.oldest.chunk) as usize).map_or(&self.open, |full| full)
    }

    #[inline]
    fn at(&self, position: Position) -> Option<MessageId<'_>> {
        MessageId::read(&self.chunk(position)[position.offset.into()..])
    }

    /// Finds a message that had this id and for which `is_recent` holds.
    #[inline]
    pub fn find(&self, id: &[u8], is_recent: impl Fn(&MessageId<'_>) -> bool) -> Option<MessageId<'_>> {
        let is_it = |position| self.at(position).is_some_and(|seen| seen.id == id && is_recent(&seen));
        self.at(self.by_id.find(self.by_id.hash(id), is_it)?)
    }

    #[inline]
    pub fn insert(&mut self, seen: MessageId<'_>) {
        if self.open.len() >= CHUNK_BYTES {
            self.full_capacity += self.open.capacity();
            self.full.push_back(Arc::new(std::mem::replace(&mut self.open, Vec::with_capacity(CHUNK_BYTES + 256))));
        }
        let chunk = self.oldest.chunk.wrapping_add(self.full.len() as u32);
        self.by_id.insert(self.by_id.hash(seen.id), Position { chunk, offset: self.open.len() as u16 });
        seen.write(&mut self.open);
        self.bytes += seen.encoded_len() as u64;
    }

    pub fn oldest(&self) -> Option<MessageId<'_>> {
        self.at(self.oldest)
    }

    /// Forgets the oldest id and returns its sequence, unless `is_recent` holds for it.
    pub fn expire_one(&mut self, is_recent: impl Fn(&MessageId<'_>) -> bool) -> Option<StreamSeq> {
        let seen = self.at(self.oldest).filter(|seen| !is_recent(seen))?;
        let (seq, hash, len) = (seen.seq, self.by_id.hash(seen.id), seen.encoded_len());
        self.by_id.remove(hash, self.oldest);
        self.bytes -= len as u64;
        let end = usize::from(self.oldest.offset) + len;
        if end < self.chunk(self.oldest).len() {
            self.oldest.offset = end as u16;
        } else if let Some(expired) = self.full.pop_front() {
            self.full_capacity -= expired.capacity();
            self.oldest = Position { chunk: self.oldest.chunk.wrapping_add(1), offset: 0 };
        } else {
            *self = Self::default();
        }
        Some(seq)
    }

    pub fn snapshot(&self) -> DedupSnapshot {
        let chunks = self.full.iter().cloned().chain([Arc::new(self.open.clone())]).collect();
        DedupSnapshot { chunks, start: self.oldest.offset.into() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ids_are_found_until_they_expire_and_then_take_no_memory() {
        let id = |number: i64| format!("{number:0>width$}", width = 1 + number as usize % 300).into_bytes();
        let mut dedup = Dedup::default();
        for number in 1..=3000 {
            dedup.insert(MessageId { time: Timestamp(number), seq: StreamSeq(number as u64), id: &id(number) });
        }
        while dedup.expire_one(|seen| seen.time > Timestamp(1000)).is_some() {}
        for number in 1..=3001 {
            let found = dedup.find(&id(number), |seen| seen.time > Timestamp::ZERO).map(|seen| seen.seq.0 as i64);
            assert_eq!(found, (1001..=3000).contains(&number).then_some(number));
        }
        assert_eq!(dedup.find(&id(1500), |seen| seen.time > Timestamp(1500)), None);
        assert_eq!(dedup.snapshot().pieces().map(|piece| piece.len() as u64).sum::<u64>(), dedup.bytes());
        while dedup.expire_one(|seen| seen.time > Timestamp(3000)).is_some() {}
        assert_eq!((dedup.bytes(), dedup.open.capacity(), dedup.full.capacity()), (0, 0, 0));
    }
}
