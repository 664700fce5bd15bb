//! A stream's backup, in the format that nats-server 2.15 writes and reads.
//! `docs/reference/store-format.md` specifies it.
//!
//! What is read back is exactly what was written, or a [`Fault`]. Both directions work a piece at a time, off the shard.
//!
//! An archive is a list of entries in an S2 stream. What that list has no place for is in frames that other readers
//! skip, so corelay's own backups lose nothing and nats-server can still restore them.

mod consumers;
mod frames;
#[cfg(any(test, feature = "fuzzing"))]
pub mod fuzz;
mod reader;
mod states;
mod store_files;
#[cfg(test)]
mod tests;
mod writer;

pub use self::consumers::{Pair, progress_at};
pub use self::reader::{Item, Reader, Summary};
pub use self::states::{ConsumerStates, Format};
pub use self::writer::Writer;
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::store::{self, Content, Put};

const MAGIC: &[u8] = b"NATSARC1";
const STATE_NAME: &[u8] = b"state.json";
const CONSUMER_PREFIX: &str = "consumers/";
/// The most that the state, one consumer or one extra may take.
const RECORD_BYTES_MAX: u64 = 64 << 20;
/// About what one step reads or writes, before compression.
const STEP_BYTES: usize = 1 << 20;

/// What corelay's frames hold: records that are each one of these kinds and its bytes.
mod extra {
    pub const VERSION: u64 = 1;

    /// The version, and then the last message's id.
    pub const BEGIN: u64 = 1;
    pub const NOTE: u64 = 2;
    pub const IDS: u64 = 3;
    /// The checksum of all entries and earlier records, in the order of their frames.
    pub const END: u64 = 4;
}

/// Why an archive cannot be restored.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    #[error("the archive is cut short")]
    Cut,
    #[error("the archive is damaged: {0}")]
    Damaged(String),
    #[error("the archive is not a stream's backup in a format that corelay reads (NATSARC1, compressed with S2)")]
    Foreign,
    #[error(
        "the archive is in the tar format of nats-server before 2.15, which corelay cannot read; restore it there, \
         and use `corelay store import`"
    )]
    Tar,
    #[error("the archive is in the format {0}, which needs a newer corelay")]
    Newer(String),
    #[error("message {0} of the archive exceeds max_payload")]
    TooLarge(u64),
}

fn damaged(cause: impl ToString) -> Fault {
    Fault::Damaged(cause.to_string())
}

/// A message, or with no sequence a named text. One with nothing at all ends the list.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Entry<'a> {
    pub seq: StreamSeq,
    pub time: Timestamp,
    /// Its subject is the entry's name.
    pub content: Content<'a>,
}

/// The fields before an entry's bytes.
struct Head {
    seq: StreamSeq,
    time: Timestamp,
    /// Of the name, the headers and the payload.
    lens: [u64; 3],
}

impl Head {
    /// No head is longer.
    const BYTES_MAX: usize = 50;

    fn read(from: &mut store::Reader<'_>) -> Option<Self> {
        let (name_len, time, seq) = (from.number()?, Timestamp(from.signed()?), StreamSeq(from.number()?));
        Some(Self { seq, time, lens: [name_len, from.number()?, from.number()?] })
    }
}

impl<'a> Entry<'a> {
    fn write(&self, out: &mut Vec<u8>) {
        let Content { subject, headers, payload, .. } = self.content;
        out.put(subject.len() as u64);
        out.put_signed(self.time.0);
        [self.seq.0, headers.len() as u64, payload.len() as u64].into_iter().for_each(|number| out.put(number));
        [subject, headers, payload].into_iter().for_each(|part| out.extend_from_slice(part));
    }

    /// The entry at the start of `bytes`, and what follows it. `None` unless it is whole.
    pub fn read(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let mut from = store::Reader(bytes);
        let Head { seq, time, lens } = Head::read(&mut from)?;
        let [subject, headers, payload] = lens.map(|len| from.0.split_off(..usize::try_from(len).ok()?));
        let content = Content { subject: subject?, headers: headers?, payload: payload?, id: 0..0 };
        Some((Self { seq, time, content }, from.0))
    }
}
