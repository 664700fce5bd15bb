//! Effects: the changes to a store, in a form that any other store can apply.
//!
//! A store that applies another's effects in order comes to hold the same messages, times and ids. An effect names no
//! file offset and no subject number, so the two may differ in their medium, their segments and their tables.
//!
//! Effects carry no decision. Whoever made a change has checked the limits, the guards and the clock.

use std::ops::Range;

use super::codec::{Put, Reader};

use super::index::dedup::MessageId;
use super::log::CommitId;
use super::log::LogPosition;
use super::record::Content;
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect<'a> {
    /// A message is stored, under a sequence beyond the last.
    Message {
        seq: StreamSeq,
        time: Timestamp,
        content: Content<'a>,
    },
    /// The sequences up to `seq` are used up with no message, and the last of them has this time.
    Advanced {
        seq: StreamSeq,
        time: Timestamp,
    },
    /// The id of a message that has no record is remembered, and the message's sequence is used up.
    IdKept(MessageId<'a>),
    /// Any messages from `first` to `last` are removed.
    Removed {
        first: StreamSeq,
        last: StreamSeq,
    },
    /// A message is removed and its bytes are overwritten. Its id, if it had one, is still remembered.
    Erased {
        seq: StreamSeq,
        id: &'a [u8],
    },
    /// Every message is removed.
    Cleared,
    /// The ids of the messages up to this sequence are forgotten. This is not logged.
    IdsExpired {
        until: StreamSeq,
    },
    /// An id is restored from a backup. Only a checkpoint makes it durable.
    IdRestored(MessageId<'a>),
    /// The id of the last message is restored from a backup. Only a checkpoint makes it durable.
    LastIdRestored(&'a [u8]),
    /// The effects up to [`Effect::GroupEnded`] survive a crash together. They hold this many messages and bytes.
    GroupBegan {
        messages: u32,
        bytes: u32,
    },
    GroupEnded,
    /// A change to what the store's owner keeps besides messages. The store does not look inside.
    Note(&'a [u8]),
}

/// An encoded effect starts with one of these.
mod tag {
    pub const MESSAGE: u64 = 1;
    pub const ADVANCED: u64 = 2;
    pub const ID_KEPT: u64 = 3;
    pub const REMOVED: u64 = 4;
    pub const ERASED: u64 = 5;
    pub const CLEARED: u64 = 6;
    pub const IDS_EXPIRED: u64 = 7;
    pub const ID_RESTORED: u64 = 8;
    pub const LAST_ID_RESTORED: u64 = 9;
    pub const GROUP_BEGAN: u64 = 10;
    pub const GROUP_ENDED: u64 = 11;
    pub const NOTE: u64 = 12;
}

impl<'a> Effect<'a> {
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        let mut head = |tag: u64, numbers: &[u64]| [tag].iter().chain(numbers).for_each(|&number| out.put(number));
        match *self {
            Self::Message { seq, time, content: Content { subject, headers, payload, ref id } } => {
                head(tag::MESSAGE, &[seq.0, id.start as u64, id.end as u64]);
                out.put_signed(time.0);
                [subject, headers, payload].into_iter().for_each(|part| out.put_bytes(part));
            }
            Self::Advanced { seq, time } => {
                head(tag::ADVANCED, &[seq.0]);
                out.put_signed(time.0);
            }
            Self::IdKept(id) => {
                head(tag::ID_KEPT, &[]);
                id.write(out);
            }
            Self::Removed { first, last } => head(tag::REMOVED, &[first.0, last - first]),
            Self::Erased { seq, id } => {
                head(tag::ERASED, &[seq.0]);
                out.put_bytes(id);
            }
            Self::Cleared => head(tag::CLEARED, &[]),
            Self::IdsExpired { until } => head(tag::IDS_EXPIRED, &[until.0]),
            Self::IdRestored(id) => {
                head(tag::ID_RESTORED, &[]);
                id.write(out);
            }
            Self::LastIdRestored(id) => {
                head(tag::LAST_ID_RESTORED, &[]);
                out.put_bytes(id);
            }
            // The counts have a fixed width, so that they can be filled in once the group has ended.
            Self::GroupBegan { messages, bytes } => {
                head(tag::GROUP_BEGAN, &[]);
                out.extend_from_slice([messages, bytes].map(u32::to_le_bytes).as_flattened());
            }
            Self::GroupEnded => head(tag::GROUP_ENDED, &[]),
            Self::Note(note) => {
                head(tag::NOTE, &[]);
                out.put_bytes(note);
            }
        }
    }

    fn read(from: &mut Reader<'a>) -> Option<Self> {
        let seq = |from: &mut Reader<'a>| from.number().map(StreamSeq);
        let id = |from: &mut Reader<'a>| {
            let id = MessageId::read(from.0)?;
            from.0 = &from.0[id.encoded_len()..];
            Some(id)
        };
        let fixed = |from: &mut Reader<'a>| Some(u32::from_le_bytes(from.0.split_off(..4)?.try_into().ok()?));
        Some(match from.number()? {
            tag::MESSAGE => {
                let (seq, id, time) = (seq(from)?, from.narrow()?..from.narrow()?, Timestamp(from.signed()?));
                let (subject, headers, payload) = (from.bytes()?, from.bytes()?, from.bytes()?);
                headers.get(Range::clone(&id))?;
                Self::Message { seq, time, content: Content { subject, headers, payload, id } }
            }
            tag::ADVANCED => Self::Advanced { seq: seq(from)?, time: Timestamp(from.signed()?) },
            tag::ID_KEPT => Self::IdKept(id(from)?),
            tag::REMOVED => {
                let first = seq(from)?;
                Self::Removed { first, last: first.plus(from.number()?) }
            }
            tag::ERASED => Self::Erased { seq: seq(from)?, id: from.bytes()? },
            tag::CLEARED => Self::Cleared,
            tag::IDS_EXPIRED => Self::IdsExpired { until: seq(from)? },
            tag::ID_RESTORED => Self::IdRestored(id(from)?),
            tag::LAST_ID_RESTORED => Self::LastIdRestored(from.bytes()?),
            tag::GROUP_BEGAN => Self::GroupBegan { messages: fixed(from)?, bytes: fixed(from)? },
            tag::GROUP_ENDED => Self::GroupEnded,
            tag::NOTE => Self::Note(from.bytes()?),
            _ => return None,
        })
    }
}

/// The effects of one commit, in order. A group never spans two batches.
#[derive(Debug, Clone)]
pub struct EffectBatch {
    /// Numbers a store's batches from 1, starting when the store began to record.
    pub number: u64,
    /// The first of the recording store's commits that must wait for this batch to be confirmed.
    pub commit: CommitId,
    /// Where the recording store's log ends after this batch. `None` for a memory store.
    pub log_end: Option<LogPosition>,
    pub(super) bytes: Vec<u8>,
}

impl EffectBatch {
    pub fn effects(&self) -> impl Iterator<Item = Effect<'_>> {
        let mut rest = Reader(&self.bytes);
        std::iter::from_fn(move || (!rest.is_empty()).then(|| Effect::read(&mut rest).expect("a store wrote it")))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_effect_reads_back_and_none_reads_when_it_is_cut_short() {
        let (seq, time) = (StreamSeq(1 << 40), Timestamp(-5));
        let id = MessageId { seq, time, id: b"id" };
        for effect in [
            Effect::Message { seq, time, content: Content { subject: b"a", headers: b"xid", payload: b"p", id: 1..3 } },
            Effect::Advanced { seq, time },
            Effect::IdKept(id),
            Effect::Removed { first: StreamSeq(3), last: seq },
            Effect::Erased { seq, id: b"id" },
            Effect::Cleared,
            Effect::IdsExpired { until: seq },
            Effect::IdRestored(id),
            Effect::LastIdRestored(b"id"),
            Effect::GroupBegan { messages: 2, bytes: 300 },
            Effect::GroupEnded,
            Effect::Note(b"note"),
        ] {
            let mut bytes = Vec::new();
            effect.write(&mut bytes);
            assert_eq!(Effect::read(&mut Reader(&bytes)), Some(effect));
            assert!((0..bytes.len()).all(|len| Effect::read(&mut Reader(&bytes[..len])).is_none()));
        }
    }
}
