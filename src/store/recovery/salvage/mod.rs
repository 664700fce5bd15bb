//! Reads what is left of a stream, whether or not it can be opened. A salvage yields only intact messages, each once
//! and in order, and none whose removal is still on record. It changes nothing.
//!
//! It reports what it cannot know: whether removals were lost, and whether later sequences were issued.
//!
//! It holds the checkpoint, one segment and about a bit for each message in memory. A first pass finds the messages and
//! their removals, and a second reads those that remain.

mod extent;
mod first_pass;
mod live_messages;
mod salts;
mod seq_set;

use std::io;

use self::extent::{Extent, message_in};
use self::first_pass::FirstPass;
use self::seq_set::SeqSet;
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::store::Lost;
use crate::store::disk::CHECKPOINT;
use crate::store::disk::checkpoint_file::read_remains;
use crate::store::disk::read_around_damage;
use crate::store::disk::{self, Disk, Folder, SegmentId};
use crate::store::index::dedup::{Dedup, MessageId};
use crate::store::log::segment;
use crate::store::maintenance::checkpoint::{CHECKPOINT_DRAFT, Checkpoint};
use crate::store::record::{Content, Kind, Record};

const COPY_BYTES: usize = 1 << 20;

/// A note of the store's owner, as far as it could be read.
pub enum Note<'a> {
    Whole(&'a [u8]),
    /// The start of a checkpoint that cannot be read. It may contain notes, but no checksum covers them.
    Remains(&'a [u8]),
}

pub struct Salvage {
    extents: Vec<Extent>,
    with_ids: Vec<(Extent, Timestamp)>,
    /// The ids from the checkpoint.
    ids: Dedup,
    /// The messages that the second pass has yet to yield. After that pass, those that could not be read.
    unshown: SeqSet,
    pub last_time: Timestamp,
    pub last_id: Vec<u8>,
    pub outcome: Outcome,
}

/// What could and could not be learnt of a stream.
#[derive(Debug)]
pub struct Outcome {
    /// Without a checkpoint, messages that were lost with a whole file are not counted.
    pub has_checkpoint: bool,
    /// The files in which nothing can be recognised.
    pub unreadable: Vec<SegmentId>,
    pub lost: Lost,
    /// The highest sequence on record, and whether it is certain that no higher one was issued.
    pub last_seq: StreamSeq,
    pub is_end_known: bool,
    /// If set, notes may have been lost, and so may removals of messages up to this sequence.
    pub doubtful_until: Option<StreamSeq>,
}

/// Turns an error into `None` if the data is gone or ruined. Any other error, such as a missing permission, is no
/// reason to give up on the data.
fn unless_lost<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData) => Ok(None),
        Err(error) if disk::is_medium_error(&error) => Ok(None),
        result => result.map(Some),
    }
}

fn id_in<'a>(record: &Record<'a>) -> Option<MessageId<'a>> {
    let of_message = || message_in(record).map(|it| MessageId { time: it.time, seq: it.seq, id: it.content.id() });
    if record.kind == Kind::Id { MessageId::read(record.body) } else { of_message() }.filter(|seen| !seen.id.is_empty())
}

impl Salvage {
    /// Makes the first pass, and passes the notes to `see` in order.
    pub fn begin(disk: &dyn Disk, folder: Folder, mut see: impl FnMut(Note<'_>)) -> io::Result<Self> {
        let (mut first_pass, mut ids) = (FirstPass::new(disk, folder), Dedup::default());
        let checkpoint = unless_lost(Checkpoint::read(disk, &folder.path()))?;
        let has_checkpoint = checkpoint.is_some();
        if let Some((checkpoint, _)) = checkpoint {
            checkpoint.head.notes.iter().for_each(|note| see(Note::Whole(note)));
            first_pass.after_checkpoint(&checkpoint.head, &mut see)?;
            ids = checkpoint.ids;
        } else {
            for name in [CHECKPOINT, CHECKPOINT_DRAFT] {
                if let Some(file) = unless_lost(disk.open(&folder.path().join(name)))? {
                    see(Note::Remains(&read_remains(&*file)?));
                }
            }
            first_pass.without_checkpoint(&mut see)?;
        }
        let FirstPass { mut live_messages, extents, mut with_ids, unreadable, is_end_known, .. } = first_pass;
        with_ids.sort_by_key(|(extent, _)| extent.first_seq);
        let doubtful_until = live_messages.finish();
        let (lost, last_seq) = (live_messages.lost, live_messages.last_seq);
        let outcome = Outcome { has_checkpoint, unreadable, lost, last_seq, is_end_known, doubtful_until };
        Ok(Self {
            extents,
            with_ids,
            ids,
            unshown: live_messages.live,
            last_time: live_messages.last_time,
            last_id: live_messages.last_id,
            outcome,
        })
    }

    /// Makes the second pass, and passes the messages to `see`. Afterwards, the outcome lists all that was lost.
    pub fn show_messages<E: From<io::Error>>(
        &mut self,
        disk: &dyn Disk,
        mut see: impl FnMut(StreamSeq, Timestamp, Content<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        extent::merge(disk, std::mem::take(&mut self.extents), |stored| {
            if self.unshown.remove(stored.seq) { see(stored.seq, stored.time, stored.content) } else { Ok(()) }
        })?;
        self.unshown.iter().for_each(|seq| self.outcome.lost.add(Some(seq), 0));
        self.outcome.lost.seqs.sort_unstable();
        Ok(())
    }

    /// Passes each id to `see`, encoded as [`MessageId::read`] expects. Call it after `show_messages`. The ids of lost
    /// messages are left out, so that their publishers can send them again.
    pub fn show_ids<E: From<io::Error>>(
        &self,
        disk: &dyn Disk,
        expired_until: Timestamp,
        mut see: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let mut bytes = Vec::new();
        let mut show = |seen: MessageId<'_>| {
            bytes.clear();
            seen.write(&mut bytes);
            if seen.time > expired_until && !self.unshown.contains(seen.seq) { see(&bytes) } else { Ok(()) }
        };
        for mut piece in self.ids.snapshot().pieces() {
            while let Some(seen) = MessageId::read(piece) {
                piece = &piece[seen.encoded_len()..];
                show(seen)?;
            }
        }
        for (extent, _) in self.with_ids.iter().filter(|(_, latest)| *latest > expired_until) {
            let bytes = extent.read(disk)?;
            let records = segment::records(&bytes, extent.segment.salt, extent.span.offset);
            records.filter_map(|(_, record)| id_in(&record)).try_for_each(&mut show)?;
        }
        Ok(())
    }
}

/// Copies the files of a sound stream as they are. The copy is durable when it returns.
pub fn copy_stream(from: &dyn Disk, to: &dyn Disk, folder: Folder) -> io::Result<()> {
    to.create_dir(&folder.path())?;
    for name in from.list(&folder.path())?.iter().filter(|name| !name.ends_with(".tmp")) {
        let path = folder.path().join(name);
        let (old, new) = (from.open(&path)?, to.create(&path)?);
        let data_len = old.data_len()?;
        if let len @ 1.. = old.len()? {
            new.allocate(len)?;
        }
        for start in (0..data_len).step_by(COPY_BYTES) {
            let len = COPY_BYTES.min((data_len - start) as usize);
            new.write(start, &read_around_damage(&*old, start, len)?)?;
        }
        new.sync()?;
    }
    to.sync_dir(&folder.path())?;
    to.sync_dir(Folder::PARENT.as_ref())
}
