//! Properties of S2 streams that hold for any input, for fuzzers and seeded tests.

use super::decompressor::S2Error;
use super::{BLOCK_BYTES, Decompressor, START};
use crate::config::S2Level;
use crate::transport::fuzz::cuts;
use crate::transport::{Codec, Workspace};

const LEVELS: [S2Level; 4] = [S2Level::Uncompressed, S2Level::Fast, S2Level::Better, S2Level::Best];

/// Checks `input` as the chunks of a stream, as data to compress, and as what follows such data.
pub fn assert_s2_streams_are_read_soundly(input: &[u8], seed: u64) {
    let mut rng = fastrand::Rng::with_seed(seed);
    assert_cuts_do_not_matter(&[START, input].concat(), 1 << rng.u32(4..=16), seed);

    let data = input.repeat(rng.usize(1..=(3 * BLOCK_BYTES / input.len().max(1)).clamp(1, 64)));
    let plain_len = rng.usize(..=data.len().min(100));
    let wire = compress(&data, plain_len, &mut rng);
    let (plain, stream) = wire.split_at(plain_len);
    let (unpacked, error) = read(stream, cuts(stream.len(), seed), BLOCK_BYTES);
    assert!(error.is_none() && [plain, &unpacked].concat() == data, "seed {seed}: {error:?}");

    // Random chunks never pass a checksum, so a sound stream is damaged as well.
    let mut damaged = stream.to_vec();
    if let Some(byte) = damaged.get_mut(rng.usize(..=stream.len())) {
        *byte ^= 1 << rng.u8(..8);
    }
    damaged.extend_from_slice(input);
    assert_cuts_do_not_matter(&damaged, BLOCK_BYTES, seed);
}

fn assert_cuts_do_not_matter(stream: &[u8], len_max: usize, seed: u64) {
    let whole = read(stream, [stream.len()], len_max);
    assert!(whole == read(stream, cuts(stream.len(), seed), len_max), "seed {seed}");
}

/// Wraps `data` in batches and pieces of any size, each batch at any level.
fn compress(mut data: &[u8], plain_len: usize, rng: &mut fastrand::Rng) -> Vec<u8> {
    let (mut codec, mut workspace) = (Codec::default(), Workspace::default());
    codec.start_compression(plain_len, S2Level::Fast);
    assert!(!codec.is_needless());
    let mut wire = Vec::new();
    while !data.is_empty() {
        let len_max = 1 << rng.u32(4..20);
        let taken = codec.wrap(data.chunks(rng.usize(1..=len_max)), (data.len(), len_max), &mut workspace);
        data = &data[taken..];
        wire.extend_from_slice(codec.wire());
        codec.consume(codec.wire().len(), &mut workspace);
        codec.set_compression_level(LEVELS[rng.usize(..LEVELS.len())]);
    }
    wire
}

/// Returns the bytes that a stream holds, and why reading ended early. `cuts` are the ends of its pieces.
pub fn read(stream: &[u8], cuts: impl IntoIterator<Item = usize>, len_max: usize) -> (Vec<u8>, Option<S2Error>) {
    let mut decompressor = Decompressor::default();
    let (mut data, mut start) = (Vec::new(), 0);
    let outcome = cuts.into_iter().try_for_each(|end| {
        while start < end {
            let filled = decompressor.fill(&stream[start..end], len_max);
            assert!(decompressor.capacity() <= len_max);
            start += filled?;
            assert!(start == end || !decompressor.unread().is_empty());
            data.extend_from_slice(decompressor.unread());
            decompressor.consume(decompressor.unread().len());
        }
        Ok(())
    });
    assert!(decompressor.unread().is_empty());
    (data, outcome.err())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streams_are_read_soundly() {
        for seed in 0..80 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (bits, top) = (rng.u32(0..15), rng.u8(..));
            let input: Vec<_> = (0..rng.usize(..=1 << bits)).map(|_| rng.u8(..=top)).collect();
            assert_s2_streams_are_read_soundly(&input, seed);
        }
    }
}
