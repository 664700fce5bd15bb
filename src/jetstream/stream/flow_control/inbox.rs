//! The commands that wait for a stream, in order. It sets no limit of its own: the stream pauses their sources.

use std::cell::Cell;
use std::collections::VecDeque;

use crate::base::ids::{ClientId, ConnAddr};
use crate::base::time::SteadyTime;
use crate::jetstream::address::CommandKind;
use crate::jetstream::context::Command;
use crate::metrics::Timing;
use crate::protocol::{Message, Shape};

const FIELDS_BYTES: usize = 36;
/// An empty inbox keeps no larger buffer.
const KEPT_BYTES_MAX: usize = 1 << 20;

#[derive(Default)]
pub struct Inbox {
    bytes: Vec<u8>,
    taken: usize,
    /// How many commands have ever come and gone.
    pushed: u64,
    popped: u64,
    seen: Cell<u64>,
    /// The timings of sampled commands, each with the command's number and when it came.
    timings: VecDeque<(u64, SteadyTime, Timing)>,
}

#[inline]
pub fn bytes_of(Command { message, .. }: &Command<'_>) -> usize {
    FIELDS_BYTES + message.subject.len() + message.tail.len()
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

    pub fn push(&mut self, Command { kind, message, client, conn }: &Command<'_>) {
        self.pushed += 1;
        if self.taken > self.bytes() {
            self.bytes.drain(..std::mem::take(&mut self.taken));
        }
        let Message { subject, tail, shape: Shape { reply_len, header_len, body_len } } = *message;
        let fields =
            [*kind as u32, subject.len() as u32, tail.len() as u32, reply_len, header_len, body_len, conn.to_bits()];
        self.bytes.extend_from_slice(fields.map(u32::to_ne_bytes).as_flattened());
        [&client.0.to_ne_bytes(), subject, tail].into_iter().for_each(|part| self.bytes.extend_from_slice(part));
    }

    #[inline]
    pub fn front(&self) -> Option<Command<'_>> {
        self.at(self.taken)
    }

    /// The commands from the front, if there are several and the first is not among the `count` that were last seen so.
    #[inline]
    pub fn unseen(&self, count: usize) -> Option<impl Iterator<Item = Command<'_>>> {
        if self.popped < self.seen.get() || self.pushed - self.popped < 2 {
            return None;
        }
        self.seen.set(self.pushed.min(self.popped + count as u64));
        let mut start = self.taken;
        Some(std::iter::from_fn(move || self.at(start).inspect(|command| start += bytes_of(command))))
    }

    #[inline]
    fn at(&self, start: usize) -> Option<Command<'_>> {
        let (fields, rest) = self.bytes[start..].split_first_chunk::<FIELDS_BYTES>()?;
        let [kind, subject_len, tail_len, reply_len, header_len, body_len, conn] =
            std::array::from_fn(|index| u32::from_ne_bytes(fields.as_chunks().0[index]));
        let (subject, rest) = rest.split_at(subject_len as usize);
        let message =
            Message { subject, tail: &rest[..tail_len as usize], shape: Shape { reply_len, header_len, body_len } };
        Some(Command {
            kind: CommandKind::from_byte(kind as u8),
            message,
            conn: ConnAddr::from_bits(conn),
            client: ClientId(u64::from_ne_bytes(*fields.last_chunk()?)),
        })
    }

    /// Gives the timing to the last command.
    pub fn attach(&mut self, now: SteadyTime, timing: &Timing) {
        self.timings.push_back((self.pushed, now, *timing));
    }

    /// Returns the command's timing, if it has one, and when it came.
    pub fn pop(&mut self) -> Option<(SteadyTime, Timing)> {
        self.popped += 1;
        self.taken += self.front().map_or(0, |command| bytes_of(&command));
        if self.bytes() == 0 {
            self.bytes.clear();
            self.bytes.shrink_to(KEPT_BYTES_MAX);
            self.taken = 0;
        }
        self.timings.front().filter(|(number, ..)| *number <= self.popped)?;
        self.timings.pop_front().map(|(_, came, timing)| (came, timing))
    }
}
