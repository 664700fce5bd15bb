//! The requests to a stream. Message `n`, counted from 1, is meant to get sequence `n`: it carries that number in its
//! payload, its reply subject and its id. Frames are rendered once, and patched in place for each write.

use crate::tools::bench::load::stamp;
use crate::tools::bench::load::subjects::Rows;

/// The most that one write carries, unless a single message is larger.
const BATCH_BYTES_MAX: usize = 256 << 10;
pub const TOKEN_BYTES: usize = 8;
/// With the token, an id is as long as the NUIDs that applications commonly use.
pub const ID_PREFIX_BYTES: usize = 22 - TOKEN_BYTES;

/// The low half of `seq` in hex digits, which ends a reply subject or an id.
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

/// The header block that gives message `seq` its id.
pub fn id_headers(id_prefix: &str, seq: u64) -> Vec<u8> {
    [b"NATS/1.0\r\nNats-Msg-Id: ", id_prefix.as_bytes(), &token(seq), b"\r\n\r\n"].concat()
}

/// How messages are dealt out to subjects.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Rotation,
    /// Each subject once, and from then on as if at random. In rotation, a put would always replace the oldest message
    /// and a get would read the log from end to end, which no application's keys do.
    Scattered,
}

impl Order {
    /// Which of `count` subjects message `seq` has.
    #[inline(always)]
    pub fn index(self, seq: u64, count: usize) -> usize {
        if self == Self::Scattered && seq > count as u64 {
            fastrand::Rng::with_seed(seq.wrapping_mul(0x9e37_79b9_7f4a_7c15)).usize(..count)
        } else {
            ((seq - 1) % count as u64) as usize
        }
    }
}

/// The subject of message `seq`, in rotation.
pub fn subject(subjects: &Rows, seq: u64) -> &[u8] {
    subjects.get(Order::Rotation.index(seq, subjects.count()))
}

pub struct Frames {
    bytes: Vec<u8>,
    frame_len: usize,
    /// Where the parts that change lie in a frame.
    subject_at: usize,
    token_at: usize,
    id_at: Option<usize>,
    payload_at: usize,
    subjects: Rows,
    order: Order,
    made: u64,
}

impl Frames {
    /// Answers come to `INBOX.*`. A `size` of 0 makes requests without a stamp.
    pub fn new(subjects: Rows, inbox: &str, id_prefix: Option<&str>, size: usize, in_flight: u64) -> Self {
        let headers = id_prefix.map(|prefix| id_headers(prefix, 0)).unwrap_or_default();
        let (op, lengths) = match headers.len() {
            0 => ("PUB ", format!(" {size}\r\n")),
            len => ("HPUB ", format!(" {len} {}\r\n", len + size)),
        };
        let before_token = [op.as_bytes(), subjects.get(0), b" ", inbox.as_bytes(), b"."].concat();
        let head = [&before_token[..], &token(0), lengths.as_bytes(), &headers].concat();
        let frame = stamp::frame(&head, size);
        Self {
            bytes: frame.repeat((BATCH_BYTES_MAX / frame.len()).clamp(1, in_flight as usize)),
            frame_len: frame.len(),
            subject_at: op.len(),
            token_at: before_token.len(),
            id_at: id_prefix.map(|_| head.len() - b"\r\n\r\n".len() - TOKEN_BYTES),
            payload_at: head.len(),
            subjects,
            order: Order::Rotation,
            made: 0,
        }
    }

    /// Goes on in this order, from the message after `made`.
    pub fn in_order(self, order: Order, made: u64) -> Self {
        Self { order, made, ..self }
    }

    pub fn made(&self) -> u64 {
        self.made
    }

    /// The next `count` messages, or as many of them as one write carries.
    pub fn make(&mut self, count: u64) -> &[u8] {
        let len = (count as usize * self.frame_len).min(self.bytes.len());
        let (width, names) = (self.subjects.width, &self.subjects.bytes[..]);
        let (subject_count, is_stamped) = (self.subjects.count(), self.payload_at < self.frame_len - 2);
        let (mut seq, mut name_at) = (self.made, (self.made % subject_count as u64) as usize * width);
        for frame in self.bytes[..len].chunks_exact_mut(self.frame_len) {
            seq += 1;
            if self.order == Order::Scattered {
                name_at = Order::Scattered.index(seq, subject_count) * width;
            }
            frame[self.subject_at..][..width].copy_from_slice(&names[name_at..][..width]);
            name_at = if name_at + width == names.len() { 0 } else { name_at + width };
            let token = token(seq);
            frame[self.token_at..][..TOKEN_BYTES].copy_from_slice(&token);
            if let Some(id_at) = self.id_at {
                frame[id_at..][..TOKEN_BYTES].copy_from_slice(&token);
            }
            if is_stamped {
                stamp::put_seq(&mut frame[self.payload_at..self.frame_len - 2], seq);
            }
        }
        self.made = seq;
        &self.bytes[..len]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::bench::load::subjects::Subjects;

    #[test]
    fn a_token_is_the_number_in_hex() {
        for seq in [0, 9, 10, 0xff, 0x0123_4567, 0x89ab_cdef, 0x1_ffff_fffe] {
            assert_eq!(token(seq), format!("{:08x}", seq as u32).as_bytes());
        }
    }

    #[test]
    fn a_scattered_order_reaches_each_subject_once_and_then_all_of_them_evenly() {
        let indexes = |seqs: std::ops::RangeInclusive<u64>| seqs.map(|seq| Order::Scattered.index(seq, 10));
        assert!(indexes(1..=10).eq(0..10));
        let mut pairs = [[0; 10]; 10];
        indexes(11..=20_010).zip(indexes(12..=20_011)).for_each(|(one, next)| pairs[one][next] += 1);
        assert!(pairs.as_flattened().iter().all(|count| (140..260).contains(count)), "{pairs:?}");
    }

    #[test]
    fn each_message_has_the_next_subject_and_its_own_reply_and_id() {
        let expected = |subject: &str, seq: u64| {
            let head = format!("HPUB {subject} in.{seq:08x} 37 53\r\nNATS/1.0\r\nNats-Msg-Id: id{seq:08x}\r\n\r\n");
            [head.as_bytes(), &seq.to_le_bytes(), &seq.to_le_bytes(), b"\r\n"].concat()
        };
        let mut frames = Frames::new(Subjects::new("s".into(), 2, 0).names, "in", Some("id"), 16, 2);
        assert_eq!(frames.make(1), expected("s.0.0", 1));
        assert_eq!(frames.make(5), [expected("s.1.1", 2), expected("s.0.0", 3)].concat());
        assert_eq!(frames.made(), 3);
    }
}
