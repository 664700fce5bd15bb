//! Decides where in its file each of a journal's writes goes. It never overwrites one that recovery could ask for.

use std::collections::VecDeque;

use crate::store::disk::Span;

pub struct Ring {
    file_bytes: u32,
    /// The end of the last write.
    head: u32,
    /// The writes that must stay, oldest first. Each takes two pages or more, which bounds their number.
    kept: VecDeque<Span>,
    kept_bytes: u64,
    next_number: u64,
    written_bytes: u64,
}

impl Ring {
    pub fn new(file_bytes: u32) -> Self {
        Self { file_bytes, head: 0, kept: VecDeque::new(), kept_bytes: 0, next_number: 0, written_bytes: 0 }
    }

    pub fn file_bytes(&self) -> u32 {
        self.file_bytes
    }

    pub fn extend_to(&mut self, file_bytes: u32) {
        self.file_bytes = self.file_bytes.max(file_bytes);
    }

    pub fn next_number(&self) -> u64 {
        self.next_number
    }

    /// The number of the oldest write that must stay.
    pub fn first_number(&self) -> u64 {
        self.next_number - self.kept.len() as u64
    }

    /// The total length of all writes so far.
    pub fn written_bytes(&self) -> u64 {
        self.written_bytes
    }

    /// The free space after the last write, and that at the start of the file.
    #[inline]
    fn gaps(&self) -> (u32, u32) {
        match self.kept.front() {
            None => (self.file_bytes - self.head, self.file_bytes),
            Some(oldest) if oldest.offset < self.head => (self.file_bytes - self.head, oldest.offset),
            Some(oldest) => (oldest.offset - self.head, 0),
        }
    }

    /// The longest write that fits.
    #[inline]
    pub fn room_bytes(&self) -> u32 {
        let (after_head, at_start) = self.gaps();
        after_head.max(at_start)
    }

    /// The streams that have relied on the journal since before it had written this much should flush. That keeps half
    /// of the file free. An extension is out of reach until the oldest write has moved on, so a lack of room counts too.
    pub fn flush_before(&self) -> u64 {
        let is_cramped = self.room_bytes() < self.file_bytes / 4;
        self.written_bytes.saturating_sub(if is_cramped { self.kept_bytes } else { self.file_bytes.into() } / 2)
    }

    /// Returns the offset for the next write, which must fit.
    pub fn take(&mut self, len: u32) -> u32 {
        assert!(len <= self.room_bytes(), "the journal took no more than it had room for");
        let offset = if len <= self.gaps().0 { self.head } else { 0 };
        self.kept.push_back(Span { offset, len });
        self.head = offset + len;
        self.next_number += 1;
        self.kept_bytes += u64::from(len);
        self.written_bytes += u64::from(len);
        offset
    }

    pub fn free_before(&mut self, number: u64) {
        let freed = self.kept.drain(..number.saturating_sub(self.first_number()) as usize);
        self.kept_bytes -= freed.map(|span| u64::from(span.len)).sum::<u64>();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_write_is_asked_to_make_way_when_an_extension_is_out_of_reach() {
        let mut ring = Ring::new(100);
        (0..9).for_each(|_| _ = ring.take(10));
        ring.free_before(8);
        assert_eq!(ring.take(20), 0);
        ring.extend_to(1000);
        ring.take(60);
        assert_eq!((ring.room_bytes(), ring.flush_before() > 80), (0, true));
    }

    #[test]
    fn no_write_overlaps_one_that_must_stay_while_the_file_grows_and_the_ring_turns() {
        let (mut ring, mut rng, mut spans) = (Ring::new(100), fastrand::Rng::with_seed(1), Vec::<Span>::new());
        for _ in 0..5000 {
            let len = rng.u32(1..30);
            if len > ring.room_bytes() {
                ring.free_before(rng.u64(ring.first_number()..=ring.next_number()));
                ring.extend_to((ring.file_bytes() + rng.u32(..2)).min(200));
                continue;
            }
            let kept = &spans[ring.first_number() as usize..];
            let new = Span { offset: ring.take(len), len };
            assert!(new.end() <= ring.file_bytes());
            assert!(kept.iter().all(|old| old.end() <= new.offset || new.end() <= old.offset));
            spans.push(new);
        }
        assert!(spans.iter().filter(|span| span.offset == 0).count() > 100);
    }
}
