//! Turns a frozen stream into an archive, about a megabyte at a time.

use std::io;

use super::frames::{self, Channel};
use super::{CONSUMER_PREFIX, Entry, MAGIC, STATE_NAME, STEP_BYTES, consumers, extra};
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::jetstream::api::response::StateInfo;
use crate::jetstream::stream::state::consumer_in;
use crate::store::{Content, Disk, Frozen, FrozenMessage, Put};

/// A step ends once it has met this many messages that it cannot read.
const UNREADABLE_PER_STEP_MAX: usize = 1024;

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    State,
    /// Each from this index on.
    Notes(usize),
    Ids(usize),
    Messages,
    Done,
}

pub struct Writer {
    stream: String,
    state: StateInfo,
    notes: Vec<Vec<u8>>,
    frozen: Frozen,
    now: Timestamp,
    phase: Phase,
    checksum: u32,
    /// Messages that the archive lacks, for the stream to take and look into.
    pub unreadable: Vec<StreamSeq>,
}

impl Writer {
    /// `state` counts the consumers among the `notes`.
    pub fn new(stream: String, state: StateInfo, notes: Vec<Vec<u8>>, frozen: Frozen, now: Timestamp) -> Self {
        Self { stream, state, notes, frozen, now, phase: Phase::State, checksum: 0, unreadable: Vec::new() }
    }

    pub fn is_done(&self) -> bool {
        self.phase == Phase::Done
    }

    /// Messages that the archive lacks, and whose sequences are not known.
    pub fn lost_count(&self) -> u64 {
        self.frozen.lost_count()
    }

    /// The next bytes of the archive. It blocks.
    pub fn step(&mut self, disk: &dyn Disk) -> io::Result<Vec<u8>> {
        let (mut out, mut entries, mut extras) = (Vec::new(), Vec::new(), Vec::new());
        if self.phase == Phase::State {
            self.begin(&mut out);
        }
        while entries.len() + extras.len() < STEP_BYTES {
            self.phase = match self.phase {
                Phase::Notes(index) if index < self.notes.len() => {
                    let note = std::mem::take(&mut self.notes[index]);
                    put_extra(&mut extras, extra::NOTE, &note);
                    if let Some(consumer) = consumer_in(&self.stream, &note) {
                        let name = format!("{CONSUMER_PREFIX}{}", consumer.config().name);
                        self.text(name.as_bytes(), &consumers::write(&consumer)).write(&mut entries);
                    }
                    Phase::Notes(index + 1)
                }
                Phase::Notes(_) => Phase::Ids(0),
                Phase::Ids(index) => self.frozen.ids.pieces().nth(index).map_or(Phase::Messages, |piece| {
                    put_extra(&mut extras, extra::IDS, piece);
                    Phase::Ids(index + 1)
                }),
                _ => break,
            };
        }
        self.pack(&mut out, Channel::Extras, &extras);
        let is_end = self.phase == Phase::Messages && self.add_messages(disk, &mut entries)?;
        self.pack(&mut out, Channel::Entries, &entries);
        if is_end {
            extras.clear();
            put_extra(&mut extras, extra::END, &self.checksum.to_le_bytes());
            frames::write(&mut out, Channel::Extras, &extras);
            self.phase = Phase::Done;
        }
        Ok(out)
    }

    /// nats-server looks for the magic in the first frames alone, so no extra comes before it.
    fn begin(&mut self, out: &mut Vec<u8>) {
        let (mut entries, mut extras, mut begin) = (MAGIC.to_vec(), Vec::new(), Vec::new());
        self.text(STATE_NAME, &serde_json::to_vec(&self.state).expect("it serializes")).write(&mut entries);
        begin.put(extra::VERSION);
        begin.put_bytes(&self.frozen.last_id);
        put_extra(&mut extras, extra::BEGIN, &begin);
        out.extend_from_slice(frames::START);
        self.pack(out, Channel::Entries, &entries);
        self.pack(out, Channel::Extras, &extras);
        self.phase = Phase::Notes(0);
    }

    /// Returns whether it has ended the list.
    fn add_messages(&mut self, disk: &dyn Disk, entries: &mut Vec<u8>) -> io::Result<bool> {
        let is_end = self.frozen.read(disk, |message| {
            match message {
                FrozenMessage::Message(it) => Entry { seq: it.seq, time: it.time, content: it.content }.write(entries),
                FrozenMessage::Unreadable(seq) => self.unreadable.push(seq),
            }
            entries.len() >= STEP_BYTES || self.unreadable.len() >= UNREADABLE_PER_STEP_MAX
        })?;
        if is_end {
            Entry::default().write(entries);
        }
        Ok(is_end)
    }

    fn text<'a>(&self, name: &'a [u8], payload: &'a [u8]) -> Entry<'a> {
        Entry {
            seq: StreamSeq::NONE,
            time: self.now,
            content: Content { subject: name, payload, ..Content::default() },
        }
    }

    fn pack(&mut self, out: &mut Vec<u8>, channel: Channel, bytes: &[u8]) {
        self.checksum = crc32c::crc32c_append(self.checksum, bytes);
        frames::write(out, channel, bytes);
    }
}

fn put_extra(out: &mut Vec<u8>, kind: u64, bytes: &[u8]) {
    out.put(kind);
    out.put_bytes(bytes);
}
