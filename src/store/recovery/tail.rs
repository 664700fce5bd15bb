//! Tells a torn write at the end of a log from damage. A torn write is trimmed, whereas damage loses only the records
//! that it hit.
//!
//! An unreadable stretch is damage if a later mark says that it had been synced. Otherwise it is torn if no intact
//! record follows it, or if it holds a sector of zeros: a power cut loses whole sectors of the write that it
//! interrupts.
//!
//! A group counts only if the mark that closes its commit is on disk. Otherwise all its records, which are flagged as
//! bound, are treated as part of the torn write.
//!
//! A damaged record that has a copy is yielded in its own place, from that copy.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::store::log::mark::Mark;
use crate::store::log::{copies, segment};
use crate::store::record::Record;

const SECTOR_BYTES: usize = 512;

pub enum Item<'a> {
    Record(u32, Record<'a>),
    /// An unreadable stretch, which starts at this offset.
    Damage(u32),
}

/// The records of a segment from some offset on, up to its end or its torn tail.
#[derive(Clone)]
pub struct Tail<'a> {
    bytes: &'a [u8],
    salt: u32,
    start: u32,
    at: usize,
    /// A segment is synced before the next is written, so only the newest can be torn.
    is_newest: bool,
    vouched_until: Option<u32>,
    /// Bound records before this offset are known to belong to finished commits.
    closed_until: u32,
    /// The end of the last stretch that was found to be damage.
    damaged_until: u32,
    /// The records that have copies, by offset. They are collected at the first damage.
    originals: Option<Rc<BTreeMap<u32, Record<'a>>>>,
}

pub fn is_blank(bytes: &[u8]) -> bool {
    bytes.chunks(SECTOR_BYTES).all(|sector| *sector == [0; SECTOR_BYTES][..sector.len()])
}

impl<'a> Tail<'a> {
    pub fn new(bytes: &'a [u8], salt: u32, start: u32, is_newest: bool) -> Self {
        Self {
            bytes,
            salt,
            start,
            at: 0,
            is_newest,
            vouched_until: None,
            closed_until: if is_newest { 0 } else { u32::MAX },
            damaged_until: 0,
            originals: None,
        }
    }

    /// The offset at which the log continues. Valid once the iterator is exhausted.
    pub fn end(&self) -> u32 {
        self.start + self.at as u32
    }

    /// Whether there are bytes to trim. Valid once the iterator is exhausted.
    pub fn is_torn(&self) -> bool {
        self.is_newest && !is_blank(&self.bytes[self.at..])
    }

    /// Moves to the end of the damage, or to the next record within it that has a copy.
    #[cold]
    fn step_over_damage(&mut self) -> Option<Item<'a>> {
        let offset = self.end();
        if offset >= self.damaged_until {
            self.damaged_until = offset + self.damage_len()? as u32;
        }
        let (rest, salt) = (&self.bytes[self.at..], self.salt);
        let originals = self.originals.get_or_insert_with(|| {
            let precedes =
                |at: u32, (offset, original): &(u32, Record<'_>)| *offset as usize + original.len() <= at as usize;
            let later = segment::records(rest, salt, offset);
            Rc::new(later.filter_map(|(at, copy)| copies::original_of(&copy).filter(|it| precedes(at, it))).collect())
        });
        let next = originals.range(offset..self.damaged_until).next().map_or(self.damaged_until, |(&at, _)| at);
        self.at += (next - offset) as usize;
        Some(Item::Damage(offset))
    }

    /// The copy of the next record, if that lies in damage.
    #[cold]
    fn copy_of_next(&self) -> Option<Record<'a>> {
        self.originals.as_ref().filter(|_| self.end() < self.damaged_until)?.get(&self.end()).copied()
    }

    /// The length of the unreadable stretch that comes next, unless it ends the log.
    fn damage_len(&mut self) -> Option<usize> {
        let (offset, rest) = (self.end(), &self.bytes[self.at..]);
        if is_blank(rest) {
            return None;
        }
        let len = match Record::search(rest, self.salt, offset) {
            Some((len, _)) if !self.is_newest => len,
            // End the damage where the synced part ends, since a torn write may follow it directly.
            Some((len, _)) if self.vouched_until() > offset => len.min((self.vouched_until() - offset) as usize),
            Some((len, _)) => Some(len).filter(|&len| !has_blank_sector(rest, offset, len))?,
            None => Some(rest.len()).filter(|_| !self.is_newest)?,
        };
        Some(len)
    }

    /// Whether the bound record that comes next belongs to a write that was finished.
    #[cold]
    fn is_closed(&mut self) -> bool {
        let mut ahead = Self { closed_until: u32::MAX, ..self.clone() };
        let closing = ahead.find_map(|item| match item {
            Item::Record(offset, record) if !record.is_bound => Some(offset),
            _ => None,
        });
        self.vouched_until = ahead.vouched_until;
        self.originals = ahead.originals;
        self.closed_until = closing.unwrap_or_else(|| self.vouched_until());
        self.end() < self.closed_until
    }

    fn vouched_until(&mut self) -> u32 {
        let later = segment::records(&self.bytes[self.at..], self.salt, self.end());
        *self
            .vouched_until
            .get_or_insert_with(|| later.filter_map(|(_, it)| Some(Mark::read(&it)?.synced_until)).max().unwrap_or(0))
    }
}

/// Whether any sector in the first `len` bytes is all zeros. Of the first sector, only the part within `bytes` counts.
fn has_blank_sector(bytes: &[u8], offset: u32, len: usize) -> bool {
    let (first, rest) = bytes.split_at((SECTOR_BYTES - offset as usize % SECTOR_BYTES).min(bytes.len()));
    is_blank(first)
        || rest.chunks(SECTOR_BYTES).take(len.saturating_sub(first.len()).div_ceil(SECTOR_BYTES)).any(is_blank)
}

impl<'a> Iterator for Tail<'a> {
    type Item = Item<'a>;

    #[inline]
    fn next(&mut self) -> Option<Item<'a>> {
        let offset = self.end();
        let Some(record) = Record::at(&self.bytes[self.at..], self.salt, offset).or_else(|| self.copy_of_next()) else {
            return self.step_over_damage();
        };
        if record.is_bound && offset >= self.closed_until && !self.is_closed() {
            return None;
        }
        self.at += record.len();
        Some(Item::Record(offset, record))
    }
}
