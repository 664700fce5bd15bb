//! One connection's requests to a stream. Each carries its number, counted from 1, in its payload, its reply subject and
//! its id. A stream's only publisher numbers its messages as their sequences.

use std::sync::Arc;

use crate::tools::bench::load::body::Body;
use crate::tools::bench::load::frames::{Frames, TOKEN_BYTES, token};
use crate::tools::bench::load::stamp;
use crate::tools::bench::load::subjects::Rows;

/// With the token, an id is as long as the NUIDs that applications commonly use.
pub const ID_PREFIX_BYTES: usize = 22 - TOKEN_BYTES;

/// The header line that gives message `number` its id.
pub fn id_field(id_prefix: &str, number: u64) -> Vec<u8> {
    [b"Nats-Msg-Id: ", id_prefix.as_bytes(), &token(number), b"\r\n"].concat()
}

/// How messages are dealt out to subjects.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Order {
    Rotation,
    /// Each subject once, and from then on as if at random, in another way for each `salt`. In rotation, a put would
    /// always replace the oldest message and a get would read the log from end to end, which no application's keys do.
    Scattered {
        salt: u64,
    },
}

impl Order {
    /// Which of `count` subjects message `number` has.
    #[inline(always)]
    pub fn index(self, number: u64, count: usize) -> usize {
        match self {
            Self::Scattered { salt } if number > count as u64 => {
                fastrand::Rng::with_seed((number ^ salt << 40).wrapping_mul(0x9e37_79b9_7f4a_7c15)).usize(..count)
            }
            _ => ((number - 1) % count as u64) as usize,
        }
    }
}

pub struct Requests {
    frames: Frames,
    /// Where the parts that change lie in a frame. An id ends its headers.
    subject_at: usize,
    token_at: usize,
    id_prefix: Option<String>,
    subjects: Arc<Rows>,
    order: Order,
    made: u64,
}

impl Requests {
    /// Answers come to `INBOX.*`. An empty payload gets no stamp.
    pub fn new(subjects: Arc<Rows>, inbox: &str, id_prefix: Option<String>, body: &Body, in_flight: u64) -> Self {
        let body = body.with_fields(&id_prefix.as_deref().map(|prefix| id_field(prefix, 0)).unwrap_or_default());
        let op = format!("{}PUB ", body.op_prefix());
        let line = [op.as_bytes(), subjects.get(0), b" ", inbox.as_bytes(), b".", &token(0)].concat();
        Self {
            subject_at: op.len(),
            token_at: line.len() - TOKEN_BYTES,
            frames: Frames::new(line, Arc::new(body), in_flight),
            id_prefix,
            subjects,
            order: Order::Rotation,
            made: 0,
        }
    }

    /// Goes on in this order, from the message after `made`.
    pub fn in_order(self, order: Order, made: u64) -> Self {
        Self { order, made, ..self }
    }

    pub fn order(&self) -> Order {
        self.order
    }

    pub fn id_prefix(&self) -> Option<&str> {
        self.id_prefix.as_deref()
    }

    pub fn subject(&self, number: u64) -> &[u8] {
        self.subjects.get(self.order.index(number, self.subjects.count()))
    }

    /// The number of the last one.
    #[inline]
    pub fn made(&self) -> u64 {
        self.made
    }

    /// How many one write carries.
    #[inline]
    pub fn capacity(&self) -> u64 {
        self.frames.capacity()
    }

    /// The next `count` messages. `finish` gets each one's payload.
    #[inline]
    pub fn make(&mut self, count: u64, mut finish: impl FnMut(&mut [u8])) -> &[u8] {
        let Self { subject_at, token_at, order, made, .. } = *self;
        let (width, names, has_ids) = (self.subjects.width, &self.subjects.bytes[..], self.id_prefix.is_some());
        let subject_count = self.subjects.count();
        let mut name_at = (made % subject_count as u64) as usize * width;
        self.made += count;
        self.frames.fill(
            made + 1,
            count,
            #[inline(always)]
            |number, head, payload| {
                if order != Order::Rotation {
                    name_at = order.index(number, subject_count) * width;
                }
                head[subject_at..][..width].copy_from_slice(&names[name_at..][..width]);
                name_at = if name_at + width == names.len() { 0 } else { name_at + width };
                let token = token(number);
                head[token_at..][..TOKEN_BYTES].copy_from_slice(&token);
                if has_ids {
                    let id_end = head.len() - b"\r\n\r\n".len();
                    head[id_end - TOKEN_BYTES..id_end].copy_from_slice(&token);
                }
                if !payload.is_empty() {
                    stamp::put_seq(payload, number);
                    finish(payload);
                }
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tools::bench::load::subjects::Subjects;

    #[test]
    fn a_scattered_order_reaches_each_subject_once_and_then_all_of_them_evenly() {
        let indexes = |seqs: std::ops::RangeInclusive<u64>| seqs.map(|seq| Order::Scattered { salt: 3 }.index(seq, 10));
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
        let subjects = Arc::new(Subjects::new("s".into(), 2, 0).names);
        let mut requests = Requests::new(subjects, "in", Some("id".into()), &Body::plain(16), 2);
        assert_eq!(requests.make(1, |_| {}), expected("s.0.0", 1));
        assert_eq!(requests.make(2, |_| {}), [expected("s.1.1", 2), expected("s.0.0", 3)].concat());
        assert_eq!((requests.made(), requests.capacity()), (3, 2));
    }
}
