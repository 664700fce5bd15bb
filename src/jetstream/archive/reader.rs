//! Takes an archive apart, however its bytes are cut. [`Item::End`] comes only if all of it was there and whole.
//!
//! It holds one frame, one entry and a step's output at most.

use serde::Deserialize;

use super::frames::{self, Channel, Frame};
use super::{CONSUMER_PREFIX, Entry, Fault, Head, MAGIC, RECORD_BYTES_MAX, STATE_NAME, STEP_BYTES};
use super::{consumers, damaged, extra};
use crate::base::ids::StreamSeq;
use crate::base::time::Timestamp;
use crate::jetstream::consumer::Consumer;
use crate::jetstream::stream::state::consumer_in;
use crate::store::{self, Store};

/// Where the first header of a tar file says what it is.
const TAR_MAGIC: (usize, &[u8]) = (257, b"ustar");
const NAME_BYTES_MAX: u64 = u16::MAX as u64;

/// The stream's state when it was backed up. An edited backup may give its bytes as 0.
#[derive(Debug, Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Summary {
    pub bytes: u64,
    pub first_seq: u64,
    pub last_seq: u64,
    pub last_ts: Timestamp,
    pub consumer_count: u64,
}

pub enum Item {
    /// It comes first.
    State(Summary),
    /// corelay made the archive, so its ids and notes are there. This is the last message's id.
    Native(Vec<u8>),
    /// Its config has yet to be checked.
    Consumer(Box<Consumer>),
    /// One of the stream's own.
    Note(Vec<u8>),
    Ids(Vec<u8>),
    /// Whole entries, whose sequences rise.
    Messages(Vec<u8>),
    End,
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Magic,
    State,
    /// With this many to come.
    Consumers(u64),
    Messages,
    Done,
}

#[derive(Clone, Copy, PartialEq)]
enum Extras {
    None,
    Begun,
    Ended,
}

pub struct Reader {
    stream: String,
    message_bytes_max: u64,
    now: Timestamp,
    /// Not yet unpacked.
    input: Vec<u8>,
    has_started: bool,
    /// Unpacked and not yet whole, by channel.
    unparsed: [Vec<u8>; 2],
    checksum: u32,
    phase: Phase,
    extras: Extras,
    last_seq: StreamSeq,
}

impl Reader {
    pub fn new(stream: String, message_bytes_max: usize, now: Timestamp) -> Self {
        Self {
            stream,
            message_bytes_max: message_bytes_max as u64,
            now,
            input: Vec::new(),
            has_started: false,
            unparsed: Default::default(),
            checksum: 0,
            phase: Phase::Magic,
            extras: Extras::None,
            last_seq: StreamSeq::NONE,
        }
    }

    /// Whether a step can go on without more input.
    pub fn has_more(&self) -> bool {
        Frame::read(&self.input).is_some()
    }

    /// Adds `more` to its input, and reads on. With `is_last`, nothing follows that. It must not go on after a fault.
    pub fn step(&mut self, more: &[u8], is_last: bool) -> Result<Vec<Item>, Fault> {
        let (mut input, mut items, mut taken, mut unpacked) = (std::mem::take(&mut self.input), Vec::new(), 0, 0);
        input.extend_from_slice(more);
        if !self.has_started && !frames::may_start(&input) {
            return Err(Fault::Foreign);
        }
        while let Some(frame) = Frame::read(&input[taken..]).filter(|_| unpacked < STEP_BYTES) {
            (taken, self.has_started) = (taken + frame.len, true);
            let Some(channel) = frame.channel()? else { continue };
            let mut bytes = std::mem::take(&mut self.unparsed[channel as usize]);
            let (start, checksum) = (bytes.len(), self.checksum);
            frame.unpack(&mut bytes)?;
            self.checksum = crc32c::crc32c_append(checksum, &bytes[start..]);
            unpacked += bytes.len() - start;
            let left = match channel {
                Channel::Entries => self.read_entries(&bytes, &mut items)?.len(),
                Channel::Extras => self.read_extras(&bytes, checksum, &mut items)?.len(),
            };
            bytes.drain(..bytes.len() - left);
            self.unparsed[channel as usize] = bytes;
        }
        input.drain(..taken);
        self.input = input;
        if is_last && !self.has_more() {
            self.check_end()?;
            items.push(Item::End);
        }
        Ok(items)
    }

    fn check_end(&self) -> Result<(), Fault> {
        let [entries, extras] = &self.unparsed;
        if self.phase == Phase::Magic && !MAGIC.starts_with(entries) {
            return Err(Fault::Foreign);
        }
        let is_whole = self.phase == Phase::Done && self.extras != Extras::Begun;
        if is_whole && self.input.is_empty() && extras.is_empty() { Ok(()) } else { Err(Fault::Cut) }
    }

    /// Returns what is not whole yet.
    fn read_entries<'a>(&mut self, mut rest: &'a [u8], items: &mut Vec<Item>) -> Result<&'a [u8], Fault> {
        if self.phase == Phase::Magic {
            let Some(after) = rest.strip_prefix(MAGIC) else { return name_format(rest).map_or(Ok(rest), Err) };
            (rest, self.phase) = (after, Phase::State);
        }
        let mut messages = Vec::new();
        while !rest.is_empty() {
            self.check_head(rest)?;
            let Some((entry, after)) = Entry::read(rest) else { break };
            match self.phase {
                Phase::State => items.push(Item::State(self.read_state(&entry)?)),
                Phase::Consumers(left) => items.extend(self.read_consumer(&entry, left)?),
                _ if entry == Entry::default() => self.phase = Phase::Done,
                _ if entry.seq > self.last_seq => {
                    self.last_seq = entry.seq;
                    messages.extend_from_slice(&rest[..rest.len() - after.len()]);
                }
                _ => return Err(damaged(format_args!("sequence {} is out of order", entry.seq.0))),
            }
            rest = after;
        }
        items.extend((!messages.is_empty()).then_some(Item::Messages(messages)));
        Ok(rest)
    }

    /// Refuses an entry before its bytes are gathered.
    fn check_head(&self, bytes: &[u8]) -> Result<(), Fault> {
        let Some(Head { seq, lens: [name, headers, payload], .. }) = Head::read(&mut store::Reader(bytes)) else {
            let may_grow = bytes.len() < Head::BYTES_MAX && self.phase != Phase::Done;
            return if may_grow { Ok(()) } else { Err(damaged("an entry cannot be read")) };
        };
        let len = headers.saturating_add(payload);
        match self.phase {
            Phase::Done => Err(damaged("something follows its end")),
            _ if name > NAME_BYTES_MAX => Err(damaged("an entry's name is too long")),
            Phase::Messages if len > self.message_bytes_max => Err(Fault::TooLarge(seq.0)),
            Phase::State | Phase::Consumers(_) if len > RECORD_BYTES_MAX => Err(damaged("an entry is too long")),
            _ => Ok(()),
        }
    }

    fn read_state(&mut self, Entry { content, .. }: &Entry<'_>) -> Result<Summary, Fault> {
        if content.subject != STATE_NAME {
            return Err(damaged("it does not start with the stream's state"));
        }
        let state: Summary =
            serde_json::from_slice(content.payload).map_err(|error| damaged(format_args!("its state: {error}")))?;
        self.last_seq = StreamSeq(state.first_seq).previous();
        if self.last_seq.0 > state.last_seq || state.last_seq > Store::PLACED_SEQ_MAX.0 {
            return Err(damaged("its first and last sequence are impossible"));
        }
        self.expect_consumers(state.consumer_count);
        Ok(state)
    }

    fn expect_consumers(&mut self, count: u64) {
        self.phase = if count == 0 { Phase::Messages } else { Phase::Consumers(count) };
    }

    /// corelay's own archives hold each consumer as a note too, which says more.
    fn read_consumer(&mut self, Entry { content, .. }: &Entry<'_>, left: u64) -> Result<Option<Item>, Fault> {
        let name = str::from_utf8(content.subject).ok().and_then(|name| name.strip_prefix(CONSUMER_PREFIX));
        let name = name.ok_or_else(|| damaged("a consumer is missing"))?;
        self.expect_consumers(left - 1);
        let read = || consumers::read(&self.stream, name, content.payload, self.now);
        (self.extras == Extras::None).then(|| read().map(|it| Item::Consumer(Box::new(it)))).transpose()
    }

    /// `checksum` covers what came before the last frame.
    fn read_extras<'a>(&mut self, mut rest: &'a [u8], checksum: u32, items: &mut Vec<Item>) -> Result<&'a [u8], Fault> {
        loop {
            let mut from = store::Reader(rest);
            let Some((kind, bytes)) = from.number().zip(from.bytes()) else {
                let is_too_long = rest.len() as u64 > RECORD_BYTES_MAX;
                return if is_too_long { Err(damaged("a note is too long")) } else { Ok(rest) };
            };
            rest = from.0;
            match (self.extras, kind) {
                (Extras::None, extra::BEGIN) if !matches!(self.phase, Phase::Magic | Phase::State) => {
                    items.push(Item::Native(read_beginning(bytes)?));
                    self.extras = Extras::Begun;
                }
                (Extras::Begun, extra::NOTE) => items.push(match consumer_in(&self.stream, bytes) {
                    Some(consumer) => Item::Consumer(Box::new(consumer)),
                    None => Item::Note(bytes.into()),
                }),
                (Extras::Begun, extra::IDS) => items.push(Item::Ids(bytes.into())),
                (Extras::Begun, extra::END) if bytes == checksum.to_le_bytes() => self.extras = Extras::Ended,
                _ => return Err(damaged("a frame is missing or out of place")),
            }
        }
    }
}

fn read_beginning(bytes: &[u8]) -> Result<Vec<u8>, Fault> {
    let mut from = store::Reader(bytes);
    if let Some(version) = from.number().filter(|&version| version > extra::VERSION) {
        return Err(Fault::Newer(format!("corelay {version}")));
    }
    from.bytes().filter(|id| id.len() <= u16::MAX.into()).map(Vec::from).ok_or_else(|| damaged("its last id is cut"))
}

/// What unpacked bytes are that do not start with the magic. `None` while there are too few to tell.
fn name_format(bytes: &[u8]) -> Option<Fault> {
    let (family, (tar_at, tar)) = (&MAGIC[..MAGIC.len() - 1], TAR_MAGIC);
    match bytes.get(..MAGIC.len())? {
        magic if magic.starts_with(family) => Some(Fault::Newer(magic.escape_ascii().to_string())),
        _ => bytes.get(tar_at..tar_at + tar.len()).map(|it| if it == tar { Fault::Tar } else { Fault::Foreign }),
    }
}
