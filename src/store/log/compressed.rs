//! A compressed pack, which reads like the plain pack that it was made from. Everything here blocks, so no shard calls
//! it.
//!
//! The pack is cut into frames that are compressed separately, so a read decodes only the frames that it touches. A
//! table of their offsets comes first, and the whole file is stored in [pages with parity](super::parity).

use std::io;

use super::header::header;
use super::header::{SEGMENT_HEADER_BYTES, Seed};
use super::parity::{self, Pages, STRIPE_DATA_BYTES};

use crate::store::disk::reserve;
use crate::store::disk::{AppendError, Disk, DiskFile, FileId};

/// The name of a pack while it is being rewritten. The file is then renamed over the old one.
pub const PACK_DRAFT: &str = "pack.tmp";
const FRAME_BYTES: usize = 32 << 10;
/// After the segment's header come the pack's length and the table, all of them `u32`.
const LEN_AT: usize = SEGMENT_HEADER_BYTES as usize;
const TABLE_AT: usize = LEN_AT + 4;
/// The table must fit in the first stripe.
const FRAMES_MAX: usize = (STRIPE_DATA_BYTES - TABLE_AT) / 4 - 1;
/// A stored frame starts with one of these bytes. An empty frame is one that was lost to damage.
const PLAIN: u8 = 0;
const SNAPPY: u8 = 1;
/// A lost frame reads as this byte throughout, which fails every record's checksum.
const LOST: u8 = 0xff;

pub struct Compressor<'a> {
    file: &'a dyn DiskFile,
    salt: u32,
    encoder: snap::raw::Encoder,
    /// Input that does not yet fill a frame.
    plain: Vec<u8>,
    plain_len: usize,
    frames: usize,
    frames_max: usize,
    /// The first stripe, followed by output that does not yet fill a stripe. The first stripe is written last, because
    /// it holds the table.
    stored: Vec<u8>,
    written_stripes: usize,
}

impl<'a> Compressor<'a> {
    /// Starts a pack of at most `len_max` uncompressed bytes.
    pub fn new(file: &'a dyn DiskFile, id: FileId, seed: Seed, len_max: u64) -> Self {
        let frames_max = (len_max.div_ceil(FRAME_BYTES as u64) as usize).min(FRAMES_MAX);
        let mut stored = header(seed, id.segment);
        stored.resize(TABLE_AT + 4 * (frames_max + 1), 0);
        let (salt, encoder, plain) = (seed.salt(id.segment), snap::raw::Encoder::new(), Vec::new());
        Self { file, salt, encoder, plain, plain_len: 0, frames: 0, frames_max, stored, written_stripes: 0 }
    }

    pub fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        let mut plain = std::mem::take(&mut self.plain);
        plain.extend_from_slice(bytes);
        let whole = plain.len() / FRAME_BYTES * FRAME_BYTES;
        plain[..whole].chunks(FRAME_BYTES).try_for_each(|frame| self.push_plain(frame))?;
        plain.drain(..whole);
        self.plain = plain;
        Ok(())
    }

    fn push_plain(&mut self, frame: &[u8]) -> io::Result<()> {
        let compressed = self.encoder.compress_vec(frame)?;
        let (method, data) = if compressed.len() < frame.len() { (SNAPPY, &compressed[..]) } else { (PLAIN, frame) };
        self.push_stored(&[&[method], data], frame.len())
    }

    fn push_stored(&mut self, parts: &[&[u8]], plain_len: usize) -> io::Result<()> {
        if self.frames == self.frames_max {
            return Err(io::Error::other("a pack has outgrown its table"));
        }
        self.note_frame_start(self.frames);
        (self.frames, self.plain_len) = (self.frames + 1, self.plain_len + plain_len);
        parts.iter().for_each(|part| self.stored.extend_from_slice(part));
        if self.stored.len() >= 2 * STRIPE_DATA_BYTES {
            self.written_stripes += 1;
            let second = STRIPE_DATA_BYTES..2 * STRIPE_DATA_BYTES;
            parity::write_stripe(self.file, self.salt, self.written_stripes, &self.stored[second.clone()])?;
            self.stored.drain(second);
        }
        Ok(())
    }

    fn note_frame_start(&mut self, frame: usize) {
        self.set(TABLE_AT + 4 * frame, self.stored.len() + self.written_stripes * STRIPE_DATA_BYTES);
    }

    fn set(&mut self, at: usize, number: usize) {
        self.stored[at..at + 4].copy_from_slice(&(number as u32).to_le_bytes());
    }

    /// Writes the rest of the pack. The caller syncs the file.
    pub fn finish(mut self) -> io::Result<()> {
        let last = std::mem::take(&mut self.plain);
        if !last.is_empty() {
            self.push_plain(&last)?;
        }
        (self.frames..=self.frames_max).for_each(|frame| self.note_frame_start(frame));
        self.set(LEN_AT, self.plain_len);
        let mut stripes = [0, self.written_stripes + 1].into_iter().zip(self.stored.chunks(STRIPE_DATA_BYTES));
        stripes.try_for_each(|(stripe, data)| parity::write_stripe(self.file, self.salt, stripe, data))
    }
}

pub struct Compressed {
    pub pages: Pages,
}

impl Compressed {
    pub fn open(disk: &dyn Disk, id: FileId, seed: Seed) -> io::Result<Self> {
        Ok(Self { pages: Pages::new(disk.open(&id.path())?, seed.salt(id.segment)) })
    }

    fn numbers<const N: usize>(&self, at: usize) -> io::Result<Option<[usize; N]>> {
        let number = |bytes: &[u8], place: usize| u32::from_le_bytes(bytes.as_chunks().0[place]) as usize;
        Ok(self.pages.read(at, 4 * N)?.map(|bytes| std::array::from_fn(|place| number(&bytes, place))))
    }

    /// Reads a frame as it is stored. The result is empty if the frame is lost.
    fn stored_frame(&self, frame: usize) -> io::Result<Vec<u8>> {
        let is_sound = |[start, end]: &[usize; 2]| (*start..=start + FRAME_BYTES + 1).contains(end);
        let Some([start, end]) = self.numbers(TABLE_AT + 4 * frame)?.filter(is_sound) else { return Ok(Vec::new()) };
        Ok(self.pages.read(start, end - start)?.unwrap_or_default())
    }
}

/// Decodes a stored frame into `frame`, and fills whatever is missing with [`LOST`].
fn decode(stored: &[u8], frame: &mut [u8]) {
    let len = match stored.split_first() {
        Some((&SNAPPY, data)) => snap::raw::Decoder::new().decompress(data, frame).unwrap_or(0),
        Some((&PLAIN, data)) => {
            frame.get_mut(..data.len()).map(|room| room.copy_from_slice(data)).map_or(0, |()| data.len())
        }
        _ => 0,
    };
    frame[len..].fill(LOST);
}

fn read_only<T>() -> io::Result<T> {
    Err(io::ErrorKind::Unsupported.into())
}

impl DiskFile for Compressed {
    /// If the stored length is lost, this returns the largest possible one.
    fn len(&self) -> io::Result<u64> {
        let len = self
            .numbers(LEN_AT)
            .or_else(|it| if crate::store::disk::is_medium_error(&it) { Ok(None) } else { Err(it) });
        Ok(len?.map_or(usize::MAX, |[len]| len).min(FRAMES_MAX * FRAME_BYTES) as u64)
    }

    fn data_len(&self) -> io::Result<u64> {
        self.len()
    }

    /// Bytes that are lost, or beyond the end, read as all ones.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let (mut frame, mut done) = (vec![0; FRAME_BYTES], 0);
        while done < buffer.len() {
            let at = offset as usize + done;
            decode(&self.stored_frame(at / FRAME_BYTES)?, &mut frame);
            done += io::Read::read(&mut &frame[at % FRAME_BYTES..], &mut buffer[done..])?;
        }
        Ok(done)
    }

    fn write(&self, _: u64, _: &[u8]) -> io::Result<()> {
        read_only()
    }

    fn allocate(&self, _: u64) -> io::Result<()> {
        read_only()
    }

    fn truncate(&self, _: u64) -> io::Result<()> {
        read_only()
    }

    fn sync(&self) -> io::Result<()> {
        read_only()
    }
}

/// Replaces some bytes of a pack that is `len` long. Frames move when one changes, so the file is replaced as a whole.
pub fn overwrite(
    disk: &dyn Disk,
    id: FileId,
    seed: Seed,
    len: u64,
    offset: u32,
    bytes: &[u8],
) -> Result<(), AppendError> {
    let (draft, changed) = (id.folder.path().join(PACK_DRAFT), offset as usize..offset as usize + bytes.len());
    let replace = || {
        let (old, file) = (Compressed::open(disk, id, seed)?, disk.create(&draft)?);
        let mut new = Compressor::new(&*file, id, seed, len);
        for start in (0..len as usize).step_by(FRAME_BYTES) {
            let (stored, end) = (old.stored_frame(start / FRAME_BYTES)?, (start + FRAME_BYTES).min(len as usize));
            let (from, until) = (changed.start.max(start), changed.end.min(end));
            if from < until {
                let mut frame = vec![0; end - start];
                decode(&stored, &mut frame);
                frame[from - start..until - start].copy_from_slice(&bytes[from - changed.start..until - changed.start]);
                new.push_plain(&frame)?;
            } else {
                new.push_stored(&[&stored], end - start)?;
            }
        }
        new.finish()?;
        file.sync()?;
        disk.rename(&draft, &id.path())
    };
    reserve::with_ballast(disk, len, || replace().inspect_err(|_| _ = disk.remove(&draft)))
        .map_err(AppendError::Write)?;
    // Until the rename is durable, a power cut would bring back bytes that a later erasure assumes are gone.
    disk.sync_dir(&id.folder.path()).map_err(AppendError::Sync)
}
