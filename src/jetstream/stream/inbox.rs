//! The commands that wait for a stream, in order. It sets no limit of its own: the stream pauses their sources.

use crate::ids::{ClientId, ConnAddr};
use crate::jetstream::address::Door;
use crate::jetstream::context::Command;
use crate::protocol::{Message, Shape};

const FIELDS_BYTES: usize = 36;
/// An empty inbox keeps no larger buffer.
const KEPT_BYTES_MAX: usize = 1 << 20;

#[derive(Default)]
pub struct Inbox {
    bytes: Vec<u8>,
    taken: usize,
}

impl Inbox {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty()
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes.len() - self.taken
    }

    pub fn push(&mut self, Command { door, message, client, conn }: &Command<'_>) {
        if self.taken > self.bytes() {
            self.bytes.drain(..std::mem::take(&mut self.taken));
        }
        let Message { subject, tail, shape: Shape { reply_len, header_len, body_len } } = *message;
        let fields =
            [*door as u32, subject.len() as u32, tail.len() as u32, reply_len, header_len, body_len, conn.to_bits()];
        self.bytes.extend_from_slice(fields.map(u32::to_ne_bytes).as_flattened());
        [&client.0.to_ne_bytes(), subject, tail].into_iter().for_each(|part| self.bytes.extend_from_slice(part));
    }

    #[inline]
    pub fn front(&self) -> Option<Command<'_>> {
        let (fields, rest) = self.bytes[self.taken..].split_first_chunk::<FIELDS_BYTES>()?;
        let [door, subject_len, tail_len, reply_len, header_len, body_len, conn] =
            std::array::from_fn(|index| u32::from_ne_bytes(fields.as_chunks().0[index]));
        let (subject, rest) = rest.split_at(subject_len as usize);
        let message =
            Message { subject, tail: &rest[..tail_len as usize], shape: Shape { reply_len, header_len, body_len } };
        Some(Command {
            door: Door::from_byte(door as u8),
            message,
            conn: ConnAddr::from_bits(conn),
            client: ClientId(u64::from_ne_bytes(*fields.last_chunk()?)),
        })
    }

    pub fn pop(&mut self) {
        self.taken += self.front().map_or(0, |it| FIELDS_BYTES + it.message.subject.len() + it.message.tail.len());
        if self.bytes() == 0 {
            self.bytes.clear();
            self.bytes.shrink_to(KEPT_BYTES_MAX);
            self.taken = 0;
        }
    }
}
