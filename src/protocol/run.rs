//! Consecutive messages to one subject, which can be dispatched once and carried as one piece.
//!
//! Clients buffer what they publish, so a busy publisher's read is mostly such runs. A run's messages may differ in
//! size. None has a reply or headers, and each is spelled in the usual way.

use super::parse::{ParseLimits, size_and_line_end};
use super::{Message, Shape};
use crate::base::short_bytes;

pub const RUN_MESSAGES_MAX: usize = 256;
/// A run is read again for each subscriber, so it should stay in the first-level cache.
pub const RUN_BYTES_MAX: usize = 16 << 10;

#[derive(Clone, Copy)]
pub struct Run<'a> {
    /// Whole operations, end to end; at least one.
    pub frames: &'a [u8],
    pub frame_lens: &'a [u16],
    /// What each frame has before the subject: `PUB `, or a link's name for a message and perhaps an account.
    pub prefix_len: usize,
    pub subject_len: usize,
    /// Of all the messages together.
    pub payload_bytes: usize,
}

impl<'a> Run<'a> {
    /// The run at the start of `input`, if it has at least two messages. `first` and `first_len` are the
    /// plain message that was found there, and its length.
    #[inline(always)]
    pub(super) fn gather(
        input: &'a [u8],
        (first, first_len): (&Message<'a>, usize),
        limits: &ParseLimits,
        frame_lens: &'a mut [u16; RUN_MESSAGES_MAX],
    ) -> Option<Self> {
        let prefix_len = first_len - first.tail.len() - first.subject.len();
        let head = &input[..prefix_len + first.subject.len() + 1];
        let is_repeated = short_bytes::equal(input[first_len..].get(..head.len())?, head);
        if is_repeated { Self::gather_under((head, prefix_len), input, limits, frame_lens) } else { None }
    }

    #[inline(never)]
    fn gather_under(
        (head, prefix_len): (&[u8], usize),
        input: &'a [u8],
        limits: &ParseLimits,
        frame_lens: &'a mut [u16; RUN_MESSAGES_MAX],
    ) -> Option<Self> {
        let window = &input[..input.len().min(limits.run_bytes_max.min(RUN_BYTES_MAX))];
        let name_len = if head.starts_with(b"PUB ") { "PUB ".len() } else { "RMSG ".len() };
        let next_len = |frame: &[u8]| {
            let (start, rest) = frame.split_at_checked(head.len())?;
            let (size, body) = size_and_line_end(rest).filter(|_| short_bytes::equal(start, head))?;
            let after = body.get(size..)?.strip_prefix(b"\r\n")?;
            limits.allow(frame.len() - body.len() - name_len - 2, size).then_some((frame.len() - after.len(), size))
        };
        let (mut count, mut len, mut payload_bytes) = (0, 0, 0);
        while count < RUN_MESSAGES_MAX
            && let Some((frame_len, size)) = next_len(&window[len..])
        {
            frame_lens[count] = frame_len as u16;
            (count, len, payload_bytes) = (count + 1, len + frame_len, payload_bytes + size);
        }
        let subject_len = head.len() - prefix_len - 1;
        (count > 1).then(|| Self {
            frames: &input[..len],
            frame_lens: &frame_lens[..count],
            prefix_len,
            subject_len,
            payload_bytes,
        })
    }

    #[inline]
    pub fn subject(&self) -> &'a [u8] {
        &self.frames[self.prefix_len..][..self.subject_len]
    }

    /// The length of its frames, if each had this many bytes apart from its subject and tail.
    #[inline(always)]
    pub fn len_with_prefix(&self, prefix_len: usize) -> usize {
        self.frames.len() - self.frame_lens.len() * self.prefix_len + self.frame_lens.len() * prefix_len
    }

    /// The messages at the start that fit in `bytes`, and at least one.
    pub fn truncated(self, bytes: usize) -> Self {
        let (mut count, mut len) = (self.frame_lens.len(), self.frames.len());
        while count > 1 && len > bytes {
            count -= 1;
            len -= usize::from(self.frame_lens[count]);
        }
        let mut run = Self { frames: &self.frames[..len], frame_lens: &self.frame_lens[..count], ..self };
        if count < self.frame_lens.len() {
            run.payload_bytes = run.messages().map(|(message, _)| message.shape.body_len as usize).sum();
        }
        run
    }

    /// Each message's tail.
    #[inline(always)]
    pub fn tails(self) -> impl Iterator<Item = &'a [u8]> {
        let mut rest = self.frames;
        self.frame_lens.iter().map(move |&len| {
            let frame;
            (frame, rest) = rest.split_at(usize::from(len));
            &frame[self.prefix_len + self.subject_len..]
        })
    }

    /// Each message, with the bytes that it takes in `frames`.
    #[inline(always)]
    pub fn messages(self) -> impl Iterator<Item = (Message<'a>, usize)> {
        self.tails().map(move |tail| {
            let (size, _) = size_and_line_end(&tail[1..]).expect("it was read before");
            let shape = Shape { body_len: size as u32, ..Shape::default() };
            (Message { subject: self.subject(), tail, shape }, self.prefix_len + self.subject_len + tail.len())
        })
    }
}
