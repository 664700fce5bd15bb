//! The bytes that wait to be sent on one connection, in order. Appending never moves what is already there.
//!
//! It sets no limit of its own: the connection is cut off at `max_pending`.

use std::collections::VecDeque;

use bytes::Bytes;

use super::buffers::{Buffers, Chunk};

#[derive(Default)]
pub struct Output {
    /// The chunk being filled; empty when there is none.
    last: Chunk,
    last_len: usize,
    /// Bytes waiting in all.
    len: usize,
    /// Bytes that have ever left.
    consumed: u64,
    earlier: VecDeque<Segment>,
    /// Bytes at the start of the oldest segment that have been sent.
    sent_len: usize,
    /// How much the last send took, as a guess at how much the next will.
    size_hint: usize,
    /// Whether any segment may be `Lent`.
    has_loans: bool,
}

enum Segment {
    Own(Chunk, usize),
    Shared(Bytes),
    /// Part of a receive buffer, which the driver wants back after this turn.
    Lent(Bytes),
}

impl Segment {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Own(chunk, len) => &chunk[..*len],
            Self::Shared(bytes) | Self::Lent(bytes) => bytes,
        }
    }
}

impl Output {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn consumed(&self) -> u64 {
        self.consumed
    }

    /// Appends `len` bytes for the caller to fill, if the current chunk has room for them.
    #[inline(always)]
    pub fn try_extend(&mut self, len: usize) -> Option<&mut [u8]> {
        let room = self.last.get_mut(self.last_len..self.last_len + len)?;
        self.last_len += len;
        self.len += len;
        Some(room)
    }

    pub fn push(&mut self, mut bytes: &[u8], buffers: &mut Buffers) {
        self.len += bytes.len();
        loop {
            let (fits, rest) = bytes.split_at(bytes.len().min(self.last.len() - self.last_len));
            self.last[self.last_len..][..fits.len()].copy_from_slice(fits);
            self.last_len += fits.len();
            if rest.is_empty() {
                return;
            }
            self.start_chunk(rest.len(), buffers);
            bytes = rest;
        }
    }

    /// Appends `len` bytes for the caller to fill. They must fit the largest chunk.
    #[inline]
    pub fn extend(&mut self, len: usize, buffers: &mut Buffers) -> &mut [u8] {
        if self.last.len() - self.last_len < len {
            self.start_chunk(len, buffers);
        }
        self.try_extend(len).expect("a chunk holds a run")
    }

    fn start_chunk(&mut self, len: usize, buffers: &mut Buffers) {
        let next = buffers.take_chunk(len.max(self.last.len() + 1).max(std::mem::take(&mut self.size_hint)));
        self.seal(next);
    }

    pub fn push_shared(&mut self, bytes: Bytes) {
        self.push_segment(Segment::Shared(bytes));
    }

    /// Refers to `bytes` until they are sent, or until [`Output::return_loans`].
    pub fn push_lent(&mut self, bytes: Bytes) {
        self.has_loans = true;
        self.push_segment(Segment::Lent(bytes));
    }

    fn push_segment(&mut self, segment: Segment) {
        self.len += segment.bytes().len();
        self.seal(Chunk::default());
        self.earlier.push_back(segment);
    }

    /// Replaces the lent bytes that still wait with copies.
    #[inline]
    pub fn return_loans(&mut self, mut copy: impl FnMut(&[u8]) -> Bytes) {
        if std::mem::take(&mut self.has_loans) {
            for segment in &mut self.earlier {
                if let Segment::Lent(bytes) = segment {
                    *segment = Segment::Shared(copy(bytes));
                }
            }
        }
    }

    fn seal(&mut self, next: Chunk) {
        let (chunk, len) = (std::mem::replace(&mut self.last, next), std::mem::take(&mut self.last_len));
        if len > 0 {
            self.earlier.push_back(Segment::Own(chunk, len));
        }
    }

    /// What waits, in order, in pieces that are never empty.
    pub fn slices(&self) -> impl Iterator<Item = &[u8]> {
        let mut sent_len = self.sent_len;
        let all = self.earlier.iter().map(Segment::bytes).chain([&self.last[..self.last_len]]);
        all.map(move |bytes| &bytes[std::mem::take(&mut sent_len)..]).filter(|bytes| !bytes.is_empty())
    }

    /// Forgets the first `len` bytes.
    pub fn consume(&mut self, len: usize, buffers: &mut Buffers) {
        self.len -= len;
        self.consumed += len as u64;
        self.sent_len += len;
        while let Some(oldest_len) = self.earlier.front().map(|oldest| oldest.bytes().len())
            && oldest_len <= self.sent_len
        {
            self.sent_len -= oldest_len;
            if let Some(Segment::Own(chunk, _)) = self.earlier.pop_front() {
                buffers.give_chunk(chunk);
            }
        }
        if self.len == 0 {
            self.size_hint = if self.last_len > 0 { len } else { 0 };
            (self.last_len, self.sent_len) = (0, 0);
            buffers.give_chunk(std::mem::take(&mut self.last));
        }
    }

    pub fn clear(&mut self, buffers: &mut Buffers) {
        self.consume(self.len, buffers);
    }

    /// Gives back the memory that a past backlog needed.
    pub fn shrink(&mut self) {
        self.earlier.shrink_to_fit();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_yields_what_was_pushed_however_much_each_send_takes() {
        for seed in 0..20 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut output, mut buffers, mut model) = (Output::default(), Buffers::default(), Vec::new());
            for step in 0..200 {
                let bits = rng.u32(0..17);
                let bytes = vec![step; rng.usize(1..=1 << bits)];
                match rng.u8(..6) {
                    0 => output.push_shared(bytes.clone().into()),
                    1 => output.push(&bytes, &mut buffers),
                    2 if output.try_extend(bytes.len()).map(|room| room.fill(step)).is_some() => {}
                    3 => output.push_lent(bytes.clone().into()),
                    4 => {
                        output.return_loans(Bytes::copy_from_slice);
                        continue;
                    }
                    _ => {
                        let sent = if rng.bool() { model.len() } else { rng.usize(..=model.len()) };
                        output.consume(sent, &mut buffers);
                        model.drain(..sent);
                        assert!(!model.is_empty() || output.last.is_empty(), "seed {seed}: idle, but holds a chunk");
                        continue;
                    }
                }
                model.extend(bytes);
                assert!(
                    output.slices().collect::<Vec<_>>().concat() == model && output.len() == model.len(),
                    "seed {seed}"
                );
            }
        }
    }
}
