//! The store's fuzz harnesses. The input says how to damage a sample stream, which is then checked, recovered and read
//! from end to end.

mod disk;
mod journal;
mod sample;
#[cfg(test)]
mod tests;

use std::path::PathBuf;

use crc32c::crc32c_append;

use self::disk::{Image, MemoryDisk, used_len};
pub use self::journal::assert_journals_are_survived;
pub(super) use self::sample::Writer;
use self::sample::{Messages, SAMPLES, SEED, Sample};
use super::index::block::{decode_index, encode_index};
use super::log::header::Seed;
use super::log::parity::{self, Pages};
use super::log::segment::{self};
use super::record::{self, HEADER_BYTES, Kind};
use super::{Access, ApplyError, Disk, Effect, Folder, Inspection, Owner, SegmentId, Store, Wait, recover};
use crate::base::ids::StreamSeq;
use crate::base::time::{SECOND, SteadyTime};

pub const FOLDER: Folder = Folder(1);
/// One input damages at most this many places, so that something is left.
const CHANGES_MAX: usize = 8;

/// An owner that only collects its notes.
pub struct Recovered {
    pub store: Store,
    pub notes: Vec<Vec<u8>>,
}

impl Owner for Recovered {
    fn new(store: Store) -> Self {
        Self { store, notes: Vec::new() }
    }

    fn store_mut(&mut self) -> &mut Store {
        &mut self.store
    }

    fn apply(&mut self, now: SteadyTime, effect: &Effect<'_>) -> Result<(), ApplyError> {
        if let Effect::Note(note) = effect {
            self.notes.push(note.to_vec());
        }
        self.store.apply(now, effect)
    }
}

/// A disk with an empty stream in [`FOLDER`], whose checkpoint has these notes.
pub fn stream_with_notes(notes: Vec<Vec<u8>>) -> impl Disk {
    Writer::new(notes).disk
}

fn wait_for<T>(store: &mut Store, disk: &dyn Disk, mut search: impl FnMut(&Store) -> Result<T, Wait>) -> T {
    for round in 1..100 {
        store.reset_budget();
        if let Ok(found) = search(store) {
            return found;
        }
        store.start_fetches(SteadyTime::ZERO + round * SECOND);
        while let Some(request) = store.poll_request() {
            request.run(disk).into_iter().for_each(|done| store.handle_completion(SteadyTime::ZERO, done));
        }
    }
    panic!("a search never ends");
}

/// What a broker finds when it opens a stream.
struct Opened {
    served: Messages,
    notes: Vec<Vec<u8>>,
    inspection: Inspection,
}

/// Returns `None` if the stream cannot be opened. Asserts that the check reports damage whenever a message cannot be
/// served.
fn open(disk: &MemoryDisk) -> Option<Opened> {
    let mut inspection = Inspection::new(FOLDER);
    inspection.log(disk, |_| {}).ok()?;
    let Recovered { mut store, notes } = recover(disk, FOLDER).ok()?;
    inspection.messages(disk, &store, |_| {}).expect("memory can be read");
    let (mut served, mut from) = (Messages::new(), StreamSeq::NONE);
    while let Some(found) = wait_for(&mut store, disk, |store| store.first_from(from)) {
        assert!((from..StreamSeq::MAX).contains(&found.entry.seq), "sequences rise");
        let read = |store: &Store| {
            let stored = store.read(&found, Access::InOrder)?;
            Ok(stored.map(|it| [it.content.subject, it.content.headers, it.content.payload].concat()))
        };
        match wait_for(&mut store, disk, read) {
            Some(whole) => _ = served.insert(found.entry.seq, whole),
            None => assert!(inspection.is_damaged(), "the check missed {:?}", found.entry.seq),
        }
        from = found.entry.seq.next();
    }
    Some(Opened { served, notes, inspection })
}

/// Picks a sample by the input's first bit.
fn sample_for(input: &[u8]) -> &'static Sample {
    &SAMPLES[usize::from(input.first().is_some_and(|&first| first >= 0x80))]
}

/// Damages a stream as a disk might. Each change takes six bytes of input: the file, the kind, the offset and a value.
///
/// Asserts that only published messages are served, and that a second recovery finds what the first did. One bad byte
/// may cost at most one message, which the check must name, and must bring no removed message back.
pub fn assert_damage_is_contained(input: &[u8]) {
    let sample = sample_for(input);
    let (mut image, changes) = (sample.image.clone(), input.as_chunks().0);
    let paths: Vec<_> = image.keys().filter(|path| path.starts_with(FOLDER.path())).cloned().collect();
    for &[file, kind, low, middle, high, value] in changes.iter().take(CHANGES_MAX) {
        let path = &paths[usize::from(file) % paths.len()];
        let Some(bytes) = image.get_mut(path).filter(|bytes| used_len(bytes) > 0) else { continue };
        let at = u32::from_le_bytes([low, middle, high, 0]) as usize % used_len(bytes);
        let end = bytes.len().min((at / 512 + 1 + usize::from(value % 8)) * 512);
        match kind % 8 {
            0..4 => bytes[at] ^= value,
            4 => bytes[at / 512 * 512..end].fill(0),
            5 => bytes.copy_within(at..end, at / 2),
            6 => bytes.truncate(at),
            _ => _ = image.remove(path),
        }
    }
    let is_one_byte = matches!(changes, [[_, kind, ..]] if kind % 8 < 4);
    let disk = MemoryDisk::holding(image);
    let Some(Opened { served, notes, inspection }) = open(&disk) else {
        return assert!(!is_one_byte, "one bad byte keeps the stream from opening");
    };
    assert!(served.iter().all(|(seq, whole)| sample.published.get(seq) == Some(whole)), "a message has changed");
    if is_one_byte {
        let lost: Vec<_> = sample.held.keys().filter(|seq| !served.contains_key(seq)).collect();
        assert!(
            lost.len() <= 1 && lost.iter().all(|seq| inspection.lost.seqs.contains(seq)),
            "{lost:?} {inspection:?}"
        );
        assert_eq!(served.len() + lost.len(), sample.held.len(), "a removed message is back");
        assert_eq!(notes, sample.notes);
    }
    let again = open(&disk).expect("what opened once opens again");
    assert!(again.served.keys().eq(served.keys()) && again.notes == notes, "a second recovery differs");
}

fn segments(image: &mut Image) -> impl Iterator<Item = (u32, &mut Vec<u8>)> {
    let id = |path: &PathBuf| SegmentId::from_name(path.file_name()?.to_str()?);
    image.iter_mut().filter_map(move |(path, bytes)| Some((Seed(SEED).salt(id(path)?), bytes)))
}

/// Overwrites part of a record's body, or adds a record to the log.
fn forge_record(image: &mut Image, [which, at]: [usize; 2], is_new: bool, text: &[u8]) {
    use Kind::*;
    let mut records = Vec::new();
    for (file, (salt, bytes)) in segments(image).enumerate() {
        let found = segment::records(&bytes[..used_len(bytes)], salt, 0);
        records.extend(found.map(|(offset, it)| (file, offset as usize, it.len(), it.kind, it.place)));
    }
    let (file, mut offset, mut len, mut kind, mut place) =
        records[if is_new { records.len() - 1 } else { which % records.len() }];
    let (salt, bytes) = segments(image).nth(file).expect("it was just counted");
    if is_new {
        (offset, len, place) = (offset + len, HEADER_BYTES + text.len(), at as u16);
        kind = [Message, Erased, Index, Mark, Removed, Cleared, Id, Note][which % 8];
        bytes.resize(bytes.len().max(offset + len), 0);
    }
    let record = &mut bytes[offset..offset + len];
    let start = if is_new { 0 } else { at.min(len - HEADER_BYTES) };
    record[HEADER_BYTES + start..].iter_mut().zip(text).for_each(|(byte, new)| *byte = *new);
    record::seal_bound(record, kind, which >= 0xc0, place, salt, offset as u32);
}

/// Overwrites part of the table or the frames of a compressed pack, if there is one.
fn forge_page(image: &mut Image, [high, low]: [usize; 2], text: &[u8]) -> Option<()> {
    let id = |path: &PathBuf| SegmentId::from_name(path.file_name()?.to_str()?);
    let path = image.keys().find(|path| path.extension().is_some_and(|extension| extension == "zpack"))?.clone();
    let (salt, disk) =
        (Seed(SEED).salt(id(&path)?), MemoryDisk::holding([(path.clone(), image[&path].clone())].into()));
    let file = || disk.open(&path).expect("it was just put there");
    let mut data = Pages::new(file(), salt).read(0, 4000).ok()??;
    data.iter_mut().skip(high % 16 * 256 + low).zip(text).for_each(|(byte, new)| *byte = *new);
    parity::write_stripe(&*file(), salt, 0, &data).ok()?;
    image.append(&mut disk.image());
    Some(())
}

/// Replaces some bytes of the checkpoint, which has one frame.
fn forge_checkpoint(image: &mut Image, [len, at]: [usize; 2], text: &[u8]) {
    let file = image.get_mut(&FOLDER.path().join("checkpoint")).expect("the sample has one");
    let mut data = file[8..][..u32::from_le_bytes([file[4], file[5], file[6], file[7]]) as usize].to_vec();
    let at = at.min(data.len());
    data.splice(at..data.len().min(at + len), text.iter().copied());
    let checked = [&(data.len() as u32).to_le_bytes()[..], &data].concat();
    *file = [&crc32c_append(0, &checked).to_le_bytes()[..], &checked].concat().repeat(2);
}

/// Writes arbitrary content under valid checksums. Each change is a kind, two numbers, a length and that many bytes.
///
/// Asserts that the stream is either refused or read to its end in order, and that any index that decodes can be
/// encoded again.
pub fn assert_forgery_is_survived(mut input: &[u8]) {
    if let Some(entries) = decode_index(input) {
        let mut body = Vec::new();
        encode_index(&entries, &mut body);
        assert_eq!(decode_index(&body), Some(entries));
    }
    let mut image = sample_for(input).image.clone();
    for _ in 0..CHANGES_MAX {
        let Some(&[kind, first, second, len]) = input.split_off(..4) else { break };
        let text = input.split_off(..input.len().min(usize::from(len % 64))).expect("it is that long");
        let numbers = [first, second].map(usize::from);
        match kind % 4 {
            3 => _ = forge_page(&mut image, numbers, text),
            0 => forge_checkpoint(&mut image, [numbers[0] % 16, numbers[1]], text),
            kind => forge_record(&mut image, numbers, kind == 1, text),
        }
    }
    open(&MemoryDisk::holding(image));
}
