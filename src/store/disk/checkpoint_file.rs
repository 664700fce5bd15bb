//! The file that holds a checkpoint. Its data can be read in full after damage to any one page, and to most runs of
//! pages.
//!
//! A small checkpoint is one frame, written twice. A large one is compressed and its frames have parity, since the disk
//! must have room for the old checkpoint and the new one at once.

use std::io::{self, Read, Write};

use crc32c::crc32c_append;
use snap::read::FrameDecoder;
use snap::write::FrameEncoder;

use crate::store::disk::DiskFile;
use crate::store::disk::read_around_damage;

const PAGE_BYTES: usize = 4096;
const HEADER_BYTES: usize = 8;
/// The longest frame that is written twice.
const DOUBLED_FRAME_BYTES: usize = 256 << 10;
/// The length of every frame of a large checkpoint.
const FRAME_BYTES: usize = 64 << 10;
/// A stripe has this many frames of data at most, and then its parity frames.
const DATA_FRAMES_MAX: usize = 32;
/// Each parity frame covers every fourth frame of its stripe, so any four frames in a row can be rebuilt.
const PARITY_FRAMES: usize = 4;

/// An upper bound on the file's length for this much data.
pub fn file_bytes_max(data_bytes: u64) -> u64 {
    let doubled_bytes = (data_bytes + HEADER_BYTES as u64).next_multiple_of(PAGE_BYTES as u64);
    if doubled_bytes <= DOUBLED_FRAME_BYTES as u64 {
        return 2 * doubled_bytes;
    }
    // Snappy and the frame headers each add 8 bytes per 64 KiB.
    let frames = (data_bytes + data_bytes / 1024).div_ceil(FRAME_BYTES as u64);
    (frames + frames.div_ceil(DATA_FRAMES_MAX as u64) * PARITY_FRAMES as u64) * FRAME_BYTES as u64
}

fn frame_of(data: &[u8], checksum_seed: u32, padded_to: usize) -> Vec<u8> {
    let mut frame = [&[0; 4][..], &(data.len() as u32).to_le_bytes(), data].concat();
    let checksum = crc32c_append(checksum_seed, &frame[4..]);
    frame[..4].copy_from_slice(&checksum.to_le_bytes());
    frame.resize(frame.len().next_multiple_of(padded_to), 0);
    frame
}

/// The whole file of a small checkpoint.
pub fn doubled(data: &[u8]) -> Vec<u8> {
    frame_of(data, 0, PAGE_BYTES).repeat(2)
}

fn data_in(frame: &[u8], checksum_seed: u32) -> Option<&[u8]> {
    let (checksum, rest) = frame.split_first_chunk()?;
    let checked = rest.get(..4 + u32::from_le_bytes(*rest.first_chunk()?) as usize)?;
    (crc32c_append(checksum_seed, checked) == u32::from_le_bytes(*checksum)).then_some(&checked[4..])
}

/// The checksum seed of the striped frame at `position`. No doubled frame uses such a seed, so it tells the two layouts
/// apart.
fn striped_seed(position: usize) -> u32 {
    !(position as u32)
}

fn xor_into(sum: &mut [u8], frame: &[u8]) {
    sum.iter_mut().zip(frame).for_each(|(sum, byte)| *sum ^= byte);
}

/// Writes a large checkpoint's frames.
struct Stripes<'a> {
    file: &'a dyn DiskFile,
    /// Data that has yet to be written. It fits in one frame.
    pending: Vec<u8>,
    /// The number of frames in the file so far.
    position: usize,
    /// The number of data frames in the current stripe.
    data_frames: usize,
    /// The running parity, indexed by a frame's position modulo `PARITY_FRAMES`.
    parity: [Vec<u8>; PARITY_FRAMES],
}

impl<'a> Stripes<'a> {
    fn new(file: &'a dyn DiskFile) -> Self {
        let parity = std::array::from_fn(|_| vec![0; FRAME_BYTES]);
        Self { file, pending: Vec::new(), position: 0, data_frames: 0, parity }
    }

    fn append(&mut self, frame: &[u8]) -> io::Result<()> {
        self.file.write((self.position * FRAME_BYTES) as u64, frame)?;
        self.position += 1;
        Ok(())
    }

    fn end_frame(&mut self) -> io::Result<()> {
        if self.data_frames == DATA_FRAMES_MAX {
            self.end_stripe()?;
        }
        let frame = frame_of(&self.pending, striped_seed(self.position), FRAME_BYTES);
        xor_into(&mut self.parity[self.position % PARITY_FRAMES], &frame);
        self.pending.clear();
        self.data_frames += 1;
        self.append(&frame)
    }

    fn end_stripe(&mut self) -> io::Result<()> {
        self.data_frames = 0;
        for _ in 0..PARITY_FRAMES {
            let parity = std::mem::replace(&mut self.parity[self.position % PARITY_FRAMES], vec![0; FRAME_BYTES]);
            self.append(&parity)?;
        }
        Ok(())
    }
}

impl Write for Stripes<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.pending.len() == FRAME_BYTES - HEADER_BYTES {
            self.end_frame()?;
        }
        let len = bytes.len().min(FRAME_BYTES - HEADER_BYTES - self.pending.len());
        self.pending.extend_from_slice(&bytes[..len]);
        Ok(len)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Writes a checkpoint's data into an empty file.
pub struct Frames<'a> {
    file: &'a dyn DiskFile,
    /// The caller appends data here.
    pub pending: Vec<u8>,
    /// Set once the data has outgrown a doubled frame.
    striped: Option<FrameEncoder<Stripes<'a>>>,
}

impl<'a> Frames<'a> {
    pub fn new(file: &'a dyn DiskFile) -> Self {
        Self { file, pending: Vec::new(), striped: None }
    }

    /// Writes as much of the pending data as can be written yet, or all of it if `is_end`.
    pub fn flush(&mut self, is_end: bool) -> io::Result<()> {
        if self.striped.is_none() && self.pending.len() <= DOUBLED_FRAME_BYTES - HEADER_BYTES {
            return if is_end { self.file.write(0, &doubled(&self.pending)) } else { Ok(()) };
        }
        let encoder = self.striped.get_or_insert_with(|| FrameEncoder::new(Stripes::new(self.file)));
        // Given a longer piece, the encoder would put its end in a short chunk of its own.
        self.pending.chunks(PAGE_BYTES).try_for_each(|piece| encoder.write_all(piece))?;
        self.pending.clear();
        if is_end {
            encoder.flush()?;
            encoder.get_mut().end_frame()?;
            encoder.get_mut().end_stripe()?;
        }
        Ok(())
    }
}

pub struct Contents {
    pub data: Vec<u8>,
    /// The file is damaged, although all of its data could be recovered.
    pub has_damage: bool,
}

/// Reads a checkpoint's file. Returns `None` if it is damaged beyond repair.
pub fn read(file: &dyn DiskFile) -> io::Result<Option<Contents>> {
    let len = file.len()?;
    let start = read_around_damage(file, 0, len.min((2 * PARITY_FRAMES * FRAME_BYTES) as u64) as usize)?;
    let is_striped =
        start.chunks(FRAME_BYTES).enumerate().any(|(at, frame)| data_in(frame, striped_seed(at)).is_some());
    // A striped checkpoint with one data frame looks unstriped if only the parity copy of that frame is left.
    if !is_striped && let Some(contents) = read_doubled(file, len)? {
        return Ok(Some(contents));
    }
    read_striped(file, len)
}

/// Returns what a salvage can still use of a file that [`read`] gives up on. For a large checkpoint, that is the data
/// before the damage. Otherwise it is the file's raw bytes, including the damage and both copies.
pub fn read_remains(file: &dyn DiskFile) -> io::Result<Vec<u8>> {
    let bytes = read_around_damage(file, 0, file.len()?.min((DATA_FRAMES_MAX * FRAME_BYTES) as u64) as usize)?;
    let frames = bytes.chunks(FRAME_BYTES).enumerate().map_while(|(at, frame)| data_in(frame, striped_seed(at)));
    let mut data = Vec::new();
    // Decoding fails where the Snappy stream is cut short, and leaves what it has decoded in `data`.
    _ = FrameDecoder::new(&frames.collect::<Vec<_>>().concat()[..]).read_to_end(&mut data);
    Ok(if data.is_empty() { bytes } else { data })
}

/// Reads frames that are each written twice. A checkpoint of format 2 may have any number of them.
fn read_doubled(file: &dyn DiskFile, len: u64) -> io::Result<Option<Contents>> {
    let mut contents = Contents { data: Vec::new(), has_damage: false };
    for (count, start) in (0..).zip((0..len).step_by(2 * DOUBLED_FRAME_BYTES)) {
        let pair = read_around_damage(file, start, (len - start).min(2 * DOUBLED_FRAME_BYTES as u64) as usize)?;
        let copies = [0, pair.len() / 2].map(|at| data_in(&pair[at..], count));
        let Some(data) = copies[0].or(copies[1]) else { return Ok(None) };
        contents.has_damage |= copies.contains(&None);
        contents.data.extend_from_slice(data);
    }
    Ok(Some(contents))
}

fn read_striped(file: &dyn DiskFile, len: u64) -> io::Result<Option<Contents>> {
    let (frames, stripe_frames) = (len.div_ceil(FRAME_BYTES as u64) as usize, DATA_FRAMES_MAX + PARITY_FRAMES);
    let (mut compressed, mut has_damage) = (Vec::new(), false);
    for first in (0..frames).step_by(stripe_frames) {
        let count = stripe_frames.min(frames - first);
        let stripe = read_around_damage(file, (first * FRAME_BYTES) as u64, count * FRAME_BYTES)?;
        // The XOR of each parity group. It is all zeros, or else shows the bits that damage has changed.
        let mut errors: [_; PARITY_FRAMES] = std::array::from_fn(|_| vec![0; FRAME_BYTES]);
        for (position, frame) in (first..).zip(stripe.chunks(FRAME_BYTES)) {
            xor_into(&mut errors[position % PARITY_FRAMES], frame);
        }
        has_damage |= errors.iter().flatten().any(|&byte| byte != 0);
        for (position, frame) in (first..).zip(stripe.chunks(FRAME_BYTES)).take(count.saturating_sub(PARITY_FRAMES)) {
            let (seed, error) = (striped_seed(position), &mut errors[position % PARITY_FRAMES]);
            let data = data_in(frame, seed);
            if data.is_none() {
                xor_into(error, frame);
            }
            let Some(data) = data.or_else(|| data_in(error, seed)) else { return Ok(None) };
            compressed.extend_from_slice(data);
        }
    }
    let mut data = Vec::new();
    let is_whole = FrameDecoder::new(&compressed[..]).read_to_end(&mut data).is_ok();
    Ok(is_whole.then_some(Contents { data, has_damage }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sim::disk::{Image, SimDisk};
    use crate::store::Disk;

    fn empty_file() -> Box<dyn DiskFile> {
        SimDisk::new(Image::blank(), 0).create("checkpoint".as_ref()).unwrap()
    }

    fn written(data: &[u8]) -> Box<dyn DiskFile> {
        let file = empty_file();
        let mut frames = Frames::new(&*file);
        for piece in data.chunks(50_001) {
            frames.pending.extend_from_slice(piece);
            frames.flush(false).unwrap();
        }
        frames.flush(true).unwrap();
        drop(frames);
        file
    }

    fn noise(len: usize) -> Vec<u8> {
        let mut data = vec![0; len];
        fastrand::Rng::with_seed(1).fill(&mut data);
        data
    }

    fn read_back(file: &dyn DiskFile) -> Option<(Vec<u8>, bool)> {
        read(file).unwrap().map(|contents| (contents.data, contents.has_damage))
    }

    #[test]
    fn data_of_any_size_comes_back_from_a_file_within_the_bound() {
        for len in [1, 4088, 4089, DOUBLED_FRAME_BYTES - 8, DOUBLED_FRAME_BYTES - 7, DATA_FRAMES_MAX * FRAME_BYTES] {
            let data = noise(len);
            let file = written(&data);
            assert!(file.len().unwrap() <= file_bytes_max(len as u64), "{len} bytes");
            assert!(read_back(&*file) == Some((data, false)), "{len} bytes");
        }
    }

    #[test]
    fn four_bad_frames_in_a_row_cost_nothing_and_five_are_noticed() {
        let (one_frame, five_frames) = (vec![7; 300_000], noise(300_000));
        for (data, first) in [(&one_frame, 0), (&five_frames, 0), (&five_frames, 3), (&five_frames, 5)] {
            let file = written(data);
            file.write((first * FRAME_BYTES) as u64, &vec![1; PARITY_FRAMES * FRAME_BYTES]).unwrap();
            assert!(read_back(&*file) == Some((data.clone(), true)), "from frame {first}");
        }
        let file = written(&five_frames);
        file.write(0, &vec![1; 5 * FRAME_BYTES]).unwrap();
        assert!(read_back(&*file).is_none());
    }

    #[test]
    fn what_comes_before_damage_beyond_repair_remains() {
        let data = noise(600_000);
        let file = written(&data);
        file.write(3 * FRAME_BYTES as u64, &vec![1; 5 * FRAME_BYTES]).unwrap();
        let remains = read_remains(&*file).unwrap();
        assert!(read_back(&*file).is_none() && remains.len() > FRAME_BYTES && data.starts_with(&remains));
    }

    #[test]
    fn a_large_checkpoint_of_format_2_is_read() {
        let (data, file) = (noise(600_000), empty_file());
        for (count, piece) in (0..).zip(data.chunks(DOUBLED_FRAME_BYTES - HEADER_BYTES)) {
            file.write(file.len().unwrap(), &frame_of(piece, count, PAGE_BYTES).repeat(2)).unwrap();
        }
        assert!(read_back(&*file) == Some((data, false)));
    }
}
