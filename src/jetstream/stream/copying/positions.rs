//! How far each source has come. The log has a position exactly when it has the messages up to it, and a checkpoint
//! carries it on, so neither removing those messages nor a crash changes where a source resumes.
//!
//! A run of messages and the positions that it moves make one group.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use hashbrown::HashMap;

use super::Copying;
use super::link::Link;
use crate::ids::StreamSeq;
use crate::jetstream::schema::source_wire::{Label, SourceKey};
use crate::jetstream::schema::{ApiError, Role, SOURCES_MAX};
use crate::jetstream::stream::Stream;
use crate::jetstream::stream::publish::Halt;
use crate::store::{Access, Nanos, Put, Reader, Wait};

/// The kind of its notes.
pub const POSITION: u64 = 20;
/// The room that a group reserves beyond its first message.
const GROUP_BYTES: usize = 16 << 10;
/// What a message takes in the log besides its content, with its share of an index and of the notes.
const MESSAGE_OVERHEAD_BYTES: usize = 160;
/// Those of removed sources are kept too, in case they are added again, until there are more than this.
const POSITIONS_MAX: usize = 2 * SOURCES_MAX;
/// What reading the source of a stored message is charged.
const SEARCH_COST: u32 = 1000;

#[derive(Default)]
struct Position {
    seq: u64,
    identity: String,
}

impl Position {
    fn write(&self, key: SourceKey, note: &mut Vec<u8>) {
        note.put(POSITION);
        note.put(key.0);
        note.put(self.seq);
        note.put_bytes(self.identity.as_bytes());
    }
}

#[derive(Default)]
pub struct Positions {
    /// As the log has them.
    logged: BTreeMap<SourceKey, Position>,
    /// The room that is left in the open group.
    group_bytes: Option<usize>,
    /// The links that have moved in it.
    moved: Vec<usize>,
    /// The next message to look at, and what the earlier ones gave.
    search: Option<(StreamSeq, HashMap<SourceKey, u64>)>,
}

impl Positions {
    /// Reads what follows the kind of a note.
    pub fn read(&mut self, note: &mut Reader<'_>) -> Option<()> {
        let (key, seq) = (SourceKey(note.number()?), note.number()?);
        self.logged.insert(key, Position { seq, identity: str::from_utf8(note.bytes()?).ok()?.into() });
        Some(())
    }
}

impl Copying {
    #[inline]
    pub(super) fn note_moved(&mut self, index: usize) {
        if !std::mem::replace(&mut self.links[index].is_unlogged, true) {
            self.positions.moved.push(index);
        }
    }
}

impl Stream {
    /// For a stream from the disk.
    pub(in super::super) fn resume_copying(&mut self, positions: Positions) {
        if !positions.logged.is_empty() {
            self.copying.get_or_insert_with(Copying::new).positions = positions;
        }
    }

    /// For a stream that is being restored or imported. Only a checkpoint makes it durable. Its origin may have been
    /// restored too, so whichever stream has that name counts as the same.
    pub(in super::super) fn load_position(&mut self, key: SourceKey, seq: u64) {
        let logged = &mut self.copying.get_or_insert_with(Copying::new).positions.logged;
        logged.extend((logged.len() < 2 * POSITIONS_MAX).then(|| (key, Position { seq, identity: String::new() })));
    }

    /// Unless others are loaded, they will be read from the messages.
    pub(in super::super) fn forget_positions(&mut self) {
        self.copying.iter_mut().for_each(|copying| copying.positions.logged.clear());
    }

    pub(in super::super) fn position_notes(&self) -> impl Iterator<Item = Vec<u8>> {
        self.copying.iter().flat_map(|copying| &copying.positions.logged).map(|(&key, position)| {
            let mut note = Vec::new();
            position.write(key, &mut note);
            note
        })
    }

    /// Sees to it that a group is open, and has room for a message.
    #[inline]
    pub(super) fn reserve_in_group(
        &mut self,
        now: Nanos,
        copying: &mut Copying,
        content_len: usize,
    ) -> Result<(), Halt> {
        let len = content_len + MESSAGE_OVERHEAD_BYTES;
        if let Some(left) = copying.positions.group_bytes.as_mut().filter(|left| **left >= len) {
            *left -= len;
            return Ok(());
        }
        self.close_group(copying);
        self.store.admit_group(now, 1, len + GROUP_BYTES)?.map_err(ApiError::store_failed)?;
        self.store.begin_group();
        copying.positions.group_bytes = Some(GROUP_BYTES);
        Ok(())
    }

    #[inline]
    pub(super) fn close_group(&mut self, copying: &mut Copying) {
        if copying.positions.group_bytes.take().is_some() {
            while let Some(index) = copying.positions.moved.pop() {
                self.log_position(&mut copying.positions, &mut copying.links[index]);
            }
            self.store.end_group();
        }
    }

    pub(super) fn log_position(&mut self, positions: &mut Positions, link: &mut Link) {
        let position = positions.logged.entry(link.key).or_default();
        (position.seq, link.is_unlogged) = (link.position, false);
        position.identity.clone_from(&link.identity);
        self.store.note(|note| position.write(link.key, note));
    }

    /// Gives each source that is not connected its logged position. A source that the log knows nothing of may yet
    /// have messages in a stream that was imported or restored, so their headers are read, once.
    pub(super) fn find_positions(&mut self, copying: &mut Copying) -> Result<(), Wait> {
        let Copying { role: Role::Source, links, positions, .. } = copying else { return Ok(()) };
        if positions.logged.is_empty() && !links.is_empty() {
            let (from, found) = positions.search.get_or_insert_default();
            while let Some(next) = self.store.first_from(*from)? {
                self.store.spend(SEARCH_COST)?;
                let stored = if next.entry.has_headers() { self.store.read(&next, Access::InOrder)? } else { None };
                let source = stored.and_then(|stored| Label::read(stored.content.headers));
                found.extend(source.filter(|(key, _)| found.len() < POSITIONS_MAX || found.contains_key(key)));
                *from = next.entry.seq.next();
            }
        }
        let found = positions.search.take().unwrap_or_default().1;
        self.store.begin_group();
        for link in links.iter_mut().filter(|link| link.consumer.is_empty()) {
            if let Some(Position { seq, identity }) = positions.logged.get(&link.key) {
                link.position = *seq;
                link.identity.clone_from(identity);
            } else {
                link.position = found.get(&link.key).copied().unwrap_or(0);
                self.log_position(positions, link);
            }
            link.gauge.seq.store(link.position, Relaxed);
        }
        self.store.end_group();
        if positions.logged.len() > POSITIONS_MAX {
            let keys: hashbrown::HashSet<_> = links.iter().map(|link| link.key).collect();
            positions.logged.retain(|key, _| keys.contains(key));
        }
        Ok(())
    }
}
