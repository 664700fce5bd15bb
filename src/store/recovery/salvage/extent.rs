//! Extents, which are byte ranges of segments, and the merging of their messages into sequence order.
//!
//! A pack and the segments that it was made from hold the same sequences, so several extents may be open at once.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use crate::base::ids::StreamSeq;
use crate::store::Store;
use crate::store::disk::{Disk, DiskFile, FileId, Form, Span};
use crate::store::log::compressed::Compressed;
use crate::store::log::parity::Pages;
use crate::store::log::segment;
use crate::store::record::{HEADER_BYTES, Kind, Record, Stored};

/// An extent grows no longer than this, unless a single record is longer.
const EXTENT_BYTES_MAX: u32 = 1 << 20;

/// A segment whose salt is known.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Salted {
    pub id: FileId,
    pub salt: u32,
}

impl Salted {
    pub fn open(self, disk: &dyn Disk) -> io::Result<Box<dyn DiskFile>> {
        let file = disk.open(&self.id.path())?;
        Ok(match self.id.segment.form {
            Form::Log | Form::Pack => file,
            Form::CompressedPack => Box::new(Compressed { pages: Pages::new(file, self.salt) }),
        })
    }
}

/// Returns the message in a record, if it is one that a stream could have stored.
pub fn message_in<'a>(record: &Record<'a>) -> Option<Stored<'a>> {
    let is_plausible = |stored: &Stored<'_>| {
        (StreamSeq(1)..=Store::PLACED_SEQ_MAX).contains(&stored.seq) && !stored.content.subject.is_empty()
    };
    matches!(record.kind, Kind::Message | Kind::Erased).then(|| Stored::read(record.body).filter(is_plausible))?
}

#[derive(Debug, Clone, Copy)]
pub struct Extent {
    pub segment: Salted,
    pub span: Span,
    /// No live message in the extent is earlier than this.
    pub first_seq: StreamSeq,
}

impl Extent {
    /// Extends the extent over a later record, unless that lies in another segment or too far on. Returns whether it
    /// did.
    pub fn grow(&mut self, segment: Salted, record: Span) -> bool {
        let fits =
            self.segment == segment && (self.span.end()..=self.span.offset + EXTENT_BYTES_MAX).contains(&record.end());
        if fits {
            self.span.len = record.end() - self.span.offset;
        }
        fits
    }

    pub fn read(&self, disk: &dyn Disk) -> io::Result<Vec<u8>> {
        segment::read_span(&*self.segment.open(disk)?, self.span)
    }
}

/// An extent in memory, and where the bodies of its remaining messages lie.
struct Loaded {
    bytes: Vec<u8>,
    messages: VecDeque<(StreamSeq, Range<usize>)>,
}

impl Loaded {
    fn new(disk: &dyn Disk, extent: &Extent) -> io::Result<Self> {
        let bytes = extent.read(disk)?;
        let place = |(offset, record): (u32, Record<'_>)| {
            let start = (offset - extent.span.offset) as usize;
            let stored = message_in(&record).filter(|it| record.kind == Kind::Message && it.seq >= extent.first_seq)?;
            Some((stored.seq, start + HEADER_BYTES..start + record.len()))
        };
        let messages = segment::records(&bytes, extent.segment.salt, extent.span.offset).filter_map(place).collect();
        Ok(Self { bytes, messages })
    }

    fn next_seq(&self) -> StreamSeq {
        self.messages.front().map_or(StreamSeq::MAX, |(seq, _)| *seq)
    }
}

/// Passes the extents' intact messages to `see` in sequence order, and each sequence only once.
pub fn merge<E: From<io::Error>>(
    disk: &dyn Disk,
    mut extents: Vec<Extent>,
    mut see: impl FnMut(Stored<'_>) -> Result<(), E>,
) -> Result<(), E> {
    extents.sort_by_key(|extent| extent.first_seq);
    let (mut unread, mut open, mut last) = (extents.iter().peekable(), Vec::<Loaded>::new(), StreamSeq::NONE);
    loop {
        open.retain(|loaded| !loaded.messages.is_empty());
        let earliest = open.iter_mut().min_by_key(|loaded| loaded.next_seq());
        let next_seq = earliest.as_ref().map_or(StreamSeq::MAX, |loaded| loaded.next_seq());
        if let Some(extent) = unread.next_if(|extent| extent.first_seq < next_seq) {
            open.push(Loaded::new(disk, extent)?);
            continue;
        }
        let Some(Loaded { bytes, messages }) = earliest else { return Ok(()) };
        if let Some((seq, body)) = messages.pop_front().filter(|(seq, _)| *seq > last) {
            last = seq;
            see(Stored::read(&bytes[body]).expect("it was read before"))?;
        }
    }
}
