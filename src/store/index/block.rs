//! A block: up to 1,024 consecutive messages of one segment. Only a small summary of each block is always in memory.
//! Its entries, one for each message, are in an index record and are read when needed.

use super::subjects::SubjectId;
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::store::codec::{Put, Reader};
use crate::store::disk::Span;
use crate::store::record::{MESSAGE_OVERHEAD_BYTES, Stored};

pub const BLOCK_ENTRIES_MAX: usize = 1024;

/// The index's entry for one message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Entry {
    pub seq: StreamSeq,
    pub time: Timestamp,
    pub offset: u32,
    pub subject: SubjectId,
    /// Twice the length of the subject, headers and payload, plus one if there are headers.
    size: u32,
    /// A lower bound on the distance, in sequences, back to the subject's previous message. 0 if the subject has none.
    gap: u32,
}

impl Entry {
    /// `previous` is an upper bound on the sequence of the subject's previous message.
    #[inline]
    pub fn new(stored: &Stored<'_>, offset: u32, previous: StreamSeq) -> Self {
        let size = (stored.content.len() as u32) << 1 | u32::from(!stored.content.headers.is_empty());
        let gap = if previous == StreamSeq::NONE { 0 } else { (stored.seq - previous).try_into().unwrap_or(u32::MAX) };
        Self { seq: stored.seq, time: stored.time, offset, subject: stored.subject_id, size, gap }
    }

    /// Pads `entries` to `len` with placeholders for unreadable records. The entries stay sorted.
    pub fn pad(entries: &mut Vec<Self>, len: usize) {
        let (seq, time) = entries.last().map_or((StreamSeq::NONE, Timestamp::ZERO), |last| (last.seq, last.time));
        entries.resize(len, Self { seq, time, offset: 0, subject: SubjectId::UNKNOWN, size: 0, gap: 1 });
    }

    /// The length of the subject, headers and payload together.
    #[inline]
    pub fn content_len(&self) -> u32 {
        self.size >> 1
    }

    #[inline]
    pub fn has_headers(&self) -> bool {
        self.size & 1 != 0
    }

    #[inline]
    pub fn span(&self) -> Span {
        Span { offset: self.offset, len: MESSAGE_OVERHEAD_BYTES as u32 + self.content_len() }
    }

    /// An upper bound on the sequence of the subject's previous message.
    #[inline]
    pub fn previous(&self) -> StreamSeq {
        if self.gap == 0 { StreamSeq::NONE } else { StreamSeq(self.seq.0.saturating_sub(self.gap.into())) }
    }
}

/// Appends the body of an index record.
pub fn encode_index(entries: &[Entry], out: &mut Vec<u8>) {
    let (mut seq, mut time, mut end) = (StreamSeq::NONE, Timestamp::ZERO, 0);
    out.put(entries.len() as u64);
    for entry in entries {
        out.put(entry.seq - seq);
        out.put_signed(entry.time.0.wrapping_sub(time.0));
        out.put_signed(i64::from(entry.offset) - i64::from(end));
        [entry.subject.0, entry.size, entry.gap].into_iter().for_each(|number| out.put(number.into()));
        (seq, time, end) = (entry.seq, entry.time, entry.span().end());
    }
}

pub fn decode_index(body: &[u8]) -> Option<Vec<Entry>> {
    let mut reader = Reader(body);
    let count = reader.narrow().filter(|&count| count <= BLOCK_ENTRIES_MAX)?;
    let mut entries = Vec::with_capacity(count);
    let (mut seq, mut time, mut end) = (0_u64, 0_i64, 0);
    for _ in 0..count {
        (seq, time) = (seq.checked_add(reader.number()?)?, time.wrapping_add(reader.signed()?));
        let offset = reader.signed()?.checked_add(end)?.try_into().ok()?;
        let (subject, size, gap) = (SubjectId(reader.narrow()?), reader.narrow()?, reader.narrow()?);
        let entry = Entry { seq: StreamSeq(seq), time: Timestamp(time), offset, subject, size, gap };
        end = entry.span().end().into();
        entries.push(entry);
    }
    Some(entries)
}

/// Returns the position of the first entry at or after `seq`.
#[inline]
pub fn place_from(entries: &[Entry], seq: StreamSeq) -> usize {
    let guess = seq.0.saturating_sub(entries.first().map_or(0, |first| first.seq.0)) as usize;
    match entries.get(guess) {
        Some(entry) if entry.seq == seq && entry.subject != SubjectId::UNKNOWN => guess,
        _ => entries.partition_point(|entry| entry.seq < seq),
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Block {
    /// The sequence at place 0. If that record was lost or erased, it is the highest that it can have had.
    pub first_seq: StreamSeq,
    pub last_seq: StreamSeq,
    /// No message in this block or an earlier one has a later time. So blocks are sorted by this, even where times step
    /// back.
    pub last_time: Timestamp,
    /// The bytes from the block's first message to the end of its last. Other records may lie among them.
    pub records: Span,
    /// Where the block's index record is. The span is empty while the block is open, or if the record was lost.
    pub index: Span,
    /// The number of entries, including those of removed messages.
    pub count: u16,
    pub live_count: u16,
    live: [u64; BLOCK_ENTRIES_MAX / 64],
}

impl Block {
    pub fn starting_with(entry: &Entry) -> Self {
        Self {
            first_seq: entry.seq,
            last_seq: entry.seq,
            last_time: entry.time,
            records: Span { offset: entry.offset, len: 0 },
            index: Span::default(),
            count: 0,
            live_count: 0,
            live: Default::default(),
        }
    }

    #[inline]
    pub fn add(&mut self, entry: &Entry, place: usize) {
        (self.last_seq, self.last_time) = (entry.seq, entry.time.max(self.last_time));
        self.records.len = entry.span().end() - self.records.offset;
        (self.count, self.live_count) = (place as u16 + 1, self.live_count + 1);
        self.live[place / 64] |= 1 << (place % 64);
    }

    /// The sequence at a place, if the block has no gaps.
    pub fn seq_if_dense(&self, place: usize) -> Option<StreamSeq> {
        let is_dense = (self.last_seq - self.first_seq).checked_add(1) == Some(self.count.into());
        is_dense.then(|| self.first_seq.plus(place as u64))
    }

    /// As [`Block::seq_if_dense`], unless the entries that are known contradict it. In format 2, a block that had lost
    /// its first record began with the sequence of a later place, and so could seem to have no gap.
    pub fn infer_seqs<'a>(&'a self, entries: &[Entry]) -> impl Fn(usize) -> Option<StreamSeq> + use<'a> {
        let mut known = entries.iter().enumerate().filter(|(_, entry)| entry.subject != SubjectId::UNKNOWN);
        let agrees = known.all(|(place, entry)| self.seq_if_dense(place) == Some(entry.seq));
        move |place| self.seq_if_dense(place).filter(|_| agrees)
    }

    #[inline]
    pub fn is_live(&self, place: usize) -> bool {
        self.live.get(place / 64).is_some_and(|word| word >> (place % 64) & 1 != 0)
    }

    #[inline]
    pub fn kill(&mut self, place: usize) {
        assert!(self.is_live(place), "a message is removed once");
        self.live[place / 64] &= !(1 << (place % 64));
        self.live_count -= 1;
    }

    /// The positions, from `start` on, of the messages that have not been removed.
    #[inline]
    pub fn live_from(&self, mut start: usize) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            loop {
                let word = self.live.get(start / 64)? >> (start % 64);
                if word != 0 {
                    start += word.trailing_zeros() as usize + 1;
                    return Some(start - 1);
                }
                start = (start | 63) + 1;
            }
        })
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        out.put(self.first_seq.0);
        out.put(self.last_seq - self.first_seq);
        out.put_signed(self.last_time.0);
        for number in [self.records.offset, self.records.len, self.index.offset, self.index.len, self.count.into()] {
            out.put(number.into());
        }
        let words = if self.live_count == self.count { 0 } else { usize::from(self.count).div_ceil(64) };
        out.put(words as u64 * 8);
        self.live[..words].iter().for_each(|word| out.extend_from_slice(&word.to_le_bytes()));
    }

    pub fn decode(reader: &mut Reader<'_>) -> Option<Self> {
        let first_seq = StreamSeq(reader.number()?);
        let (last_seq, last_time) =
            (StreamSeq(first_seq.0.checked_add(reader.number()?)?), Timestamp(reader.signed()?));
        let mut span = || Some(Span { offset: reader.narrow()?, len: reader.narrow()? });
        let (records, index) = (span()?, span()?);
        let count = reader.narrow().filter(|&count| usize::from(count) <= BLOCK_ENTRIES_MAX)?;
        let mut words = reader.bytes()?.as_chunks().0.iter();
        let live: [u64; _] = std::array::from_fn(|word| {
            let places = usize::from(count).saturating_sub(word * 64).min(64) as u32;
            !u64::MAX.unbounded_shl(places) & words.next().map_or(u64::MAX, |bytes| u64::from_le_bytes(*bytes))
        });
        let live_count = live.iter().map(|word| word.count_ones() as u16).sum();
        Some(Self { first_seq, last_seq, last_time, records, index, count, live_count, live })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_sequence_is_inferred_that_a_known_entry_contradicts() {
        let mut entries = Vec::new();
        Entry::pad(&mut entries, 4);
        entries[1] = Entry { seq: StreamSeq(2), subject: SubjectId(0), ..entries[1] };
        for (first, expected) in [(1, Some(StreamSeq(3))), (2, None)] {
            let (first_seq, last_seq) = (StreamSeq(first), StreamSeq(first + 3));
            let block = Block { first_seq, last_seq, count: 4, ..Block::starting_with(&entries[1]) };
            assert_eq!(block.infer_seqs(&entries)(2), expected);
        }
    }
}
