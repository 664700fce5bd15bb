//! The frames of one write. Where all payloads have one size they are rendered once, and each write only patches them.

use std::sync::Arc;

use super::body::Body;
use super::stamp;

/// The most that one write carries, unless a single message is larger. With a spread of sizes, it is the mean.
const WRITE_BYTES_MAX: usize = 256 << 10;
/// Hex digits that end a reply subject or an id.
pub const TOKEN_BYTES: usize = 8;

/// The low half of `seq` in hex digits.
#[inline(always)]
pub fn token(seq: u64) -> [u8; TOKEN_BYTES] {
    const ONES: u64 = 0x0101_0101_0101_0101;
    // Gives each digit a byte of its own, and turns all eight into ASCII at once.
    let spread = seq & 0xffff_ffff;
    let spread = (spread | spread << 16) & 0x0000_ffff_0000_ffff;
    let spread = (spread | spread << 8) & 0x00ff_00ff_00ff_00ff;
    let digits = (spread | spread << 4) & (15 * ONES);
    let letters = ((digits + 6 * ONES) >> 4) & ONES;
    (digits + u64::from(b'0') * ONES + letters * u64::from(b'a' - b'9' - 1)).to_be_bytes()
}

pub struct Frames {
    /// A control line up to its lengths.
    line: Vec<u8>,
    body: Arc<Body>,
    capacity: usize,
    bytes: Vec<u8>,
}

impl Frames {
    /// `line` is a control line up to its lengths. No write carries more than `count_max` messages, or fewer than one.
    pub fn new(line: Vec<u8>, body: Arc<Body>, count_max: u64) -> Self {
        let mut frames = Self { line, body, capacity: 0, bytes: Vec::new() };
        let size = frames.body.size(0);
        frames.render(size);
        let mean_len = frames.bytes.len() - (frames.body.headers().len() + size + 2) + frames.body.mean_len();
        frames.capacity = (WRITE_BYTES_MAX / mean_len).min(count_max as usize).max(1);
        if frames.body.fixed_size().is_some() {
            frames.bytes = frames.bytes.repeat(frames.capacity);
        } else {
            frames.bytes.reserve(frames.capacity * mean_len);
        }
        frames
    }

    /// How many messages one write carries.
    pub fn capacity(&self) -> u64 {
        self.capacity as u64
    }

    /// Makes `count` messages, numbered from `first`. `patch` gets each one's number, its control line with its
    /// headers, and its payload.
    #[inline(always)]
    pub fn fill(&mut self, first: u64, count: u64, mut patch: impl FnMut(u64, &mut [u8], &mut [u8])) -> &[u8] {
        let Some(size) = self.body.fixed_size() else {
            self.bytes.clear();
            for seq in first..first + count {
                let (start, size) = (self.bytes.len(), self.body.size(seq));
                self.render(size);
                let (head, payload) = split(&mut self.bytes[start..], size);
                patch(seq, head, payload);
            }
            return &self.bytes;
        };
        let frame_len = self.bytes.len() / self.capacity;
        let frames = &mut self.bytes[..count as usize * frame_len];
        for (frame, seq) in frames.chunks_exact_mut(frame_len).zip(first..) {
            let (head, payload) = split(frame, size);
            patch(seq, head, payload);
        }
        frames
    }

    fn render(&mut self, size: usize) {
        self.bytes.extend_from_slice(&self.line);
        self.body.push_lengths(&mut self.bytes, size);
        self.bytes.extend_from_slice(self.body.headers());
        self.bytes.resize(self.bytes.len() + size, stamp::FILLER);
        self.bytes.extend_from_slice(b"\r\n");
    }
}

#[inline(always)]
fn split(frame: &mut [u8], size: usize) -> (&mut [u8], &mut [u8]) {
    let (head, rest) = frame.split_at_mut(frame.len() - size - 2);
    (head, &mut rest[..size])
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::server_op::{ServerOp, parse_op};

    #[test]
    fn a_token_is_the_number_in_hex() {
        for seq in [0, 9, 10, 0xff, 0x0123_4567, 0x89ab_cdef, 0x1_ffff_fffe] {
            assert_eq!(token(seq), format!("{:08x}", seq as u32).as_bytes());
        }
    }

    #[test]
    fn each_frame_has_the_size_and_the_headers_of_its_number() {
        for body in [Body::plain(20), Body::spread(16, 5000, 1)] {
            let body = Arc::new(body.with_fields(b"A: 1\r\n"));
            let mut frames = Frames::new(b"HMSG s 1".into(), Arc::clone(&body), 9);
            let mut bytes = frames.fill(1018, 7, |seq, _, payload| stamp::put_seq(payload, seq));
            for seq in 1018..1025 {
                let Ok(Some((ServerOp::Message(message), len))) = parse_op(bytes) else { panic!("message {seq}") };
                assert!(body.check(seq, &message).is_ok() && stamp::seq(message.payload) == Some(seq));
                bytes = &bytes[len..];
            }
            assert!(bytes.is_empty());
        }
    }
}
