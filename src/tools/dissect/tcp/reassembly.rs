//! Puts one direction of a TCP connection in order: each byte comes out once, or is counted in a gap.
//!
//! Where retransmissions disagree, bytes already handed over stand. Segments beyond a hole wait for it to be filled,
//! until the hole is clearly lost or memory runs short. Where the start was not captured, the first segment seen need not
//! be the earliest, so the direction is unsettled at first: all its segments wait, until `settle` is called.

use std::collections::VecDeque;

use super::packet::Segment;
use crate::tools::dissect::item::{GapCause, Stamp};
use crate::tools::dissect::pool::Pool;

/// For all connections together. A connection that finds it spent gives up its own first hole.
const EARLY_BYTES_MAX: usize = 16 << 20;
/// In one direction, with the same consequence. A full window of Linux's default 6 MiB has about half as many.
const EARLY_SEGMENTS_MAX: usize = 8192;
/// What the receiver has acknowledged will not be sent again, but a capture from several queues may show it late.
const ACKED_WAIT_NS: i64 = 1_000_000_000;
const ACKED_WAIT_PACKETS: u8 = 32;
/// For a hole that the receiver lacks too. Linux retransmits for about this long.
const UNACKED_WAIT_NS: i64 = 900_000_000_000;
/// For a hole in a direction whose receiver is not in the capture.
const ONE_WAY_WAIT_NS: i64 = 30_000_000_000;
/// How much data may be captured ahead of its own SYN.
const BEFORE_SYN_BYTES_MAX: i64 = 1 << 20;
/// A sequence number further than this from what has been seen does not belong to the same connection.
const NEAR_BYTES_MAX: i64 = 1 << 26;
/// TCP's largest window.
const WINDOW_BYTES_MAX: i64 = 1 << 30;

pub enum Piece<'a> {
    Bytes(&'a [u8]),
    Gap(u64, GapCause),
    /// Bytes from just before the first that were seen, in a direction whose start was not captured.
    Earlier(&'a [u8]),
    /// So many bytes from further back, which join nothing that was seen.
    Stray(u64),
    End,
}

struct OutOfOrder {
    offset: i64,
    data: Vec<u8>,
    cut_len: usize,
    is_fin: bool,
    stamp: Stamp,
}

#[derive(Default)]
pub struct Reassembly {
    /// The sequence number of offset 0.
    base: Option<u32>,
    saw_start: bool,
    is_unsettled: bool,
    has_ended: bool,
    /// Packets seen since the first hole was acknowledged.
    waited_packets: u8,
    /// The lowest offset seen, the next to hand over, and the highest that the receiver acknowledged.
    first: i64,
    next: i64,
    acked: Option<i64>,
    /// By offset.
    early: VecDeque<OutOfOrder>,
    /// The latest frame that added to what has been handed over.
    stamp: Stamp,
}

impl Reassembly {
    /// Says where the direction starts, unless that is known already. Returns whether it was not.
    pub fn start_at(&mut self, seq: u32) -> bool {
        let is_news = self.could_start_at(seq);
        if is_news {
            self.base.get_or_insert(seq);
            (self.first, self.saw_start) = (self.offset(seq).unwrap_or_default(), true);
        }
        is_news
    }

    fn could_start_at(&self, seq: u32) -> bool {
        self.offset(seq).is_none_or(|offset| {
            self.is_unsettled && !self.saw_start && (0..BEFORE_SYN_BYTES_MAX).contains(&(self.first - offset))
        })
    }

    fn offset(&self, seq: u32) -> Option<i64> {
        let next_seq = self.base?.wrapping_add(self.next as u32);
        Some(self.next + i64::from(seq.wrapping_sub(next_seq) as i32))
    }

    /// Whether the segment belongs to a later connection between the same ports.
    pub fn is_stranger(&self, segment: &Segment<'_>) -> bool {
        if segment.is_syn {
            let seq = segment.seq.wrapping_add(1);
            return !self.could_start_at(seq) && self.offset(seq) != Some(self.first);
        }
        let Some(offset) = self.offset(segment.seq).filter(|_| !segment.data.is_empty() && !segment.is_reset) else {
            return false;
        };
        let ahead_max = if self.has_ended { 0 } else { WINDOW_BYTES_MAX };
        offset < self.first - NEAR_BYTES_MAX || offset > self.next + ahead_max
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    pub fn is_unsettled(&self) -> bool {
        self.is_unsettled
    }

    /// Whether it has a hole.
    pub fn is_waiting(&self) -> bool {
        !self.early.is_empty() && !self.is_unsettled
    }

    pub fn stamp(&self) -> Stamp {
        self.stamp
    }

    pub fn handle_ack(&mut self, ack: u32) {
        if let Some(offset) = self.offset(ack).filter(|offset| offset - self.next < NEAR_BYTES_MAX) {
            self.acked = self.acked.max(Some(offset));
        }
    }

    pub fn handle_segment(
        &mut self,
        segment: &Segment<'_>,
        stamp: Stamp,
        pool: &mut Pool,
        out: &mut impl FnMut(Stamp, Piece<'_>),
    ) {
        let Segment { data, cut_len, is_fin, .. } = *segment;
        if segment.is_empty() {
            return;
        }
        let seq = segment.seq.wrapping_add(segment.is_syn.into());
        if self.base.is_none() {
            (self.base, self.is_unsettled) = (Some(seq), true);
        }
        let offset = self.offset(seq).unwrap_or_default();
        if self.is_unsettled && !self.saw_start {
            self.first = self.first.min(offset);
        }
        while self.is_unsettled || offset > self.next {
            let mut copy = Vec::new();
            // An empty segment is charged too, so that the budget bounds their number.
            if self.early.len() < EARLY_SEGMENTS_MAX && pool.reserve(&mut copy, data.len().max(1), EARLY_BYTES_MAX) {
                copy.extend_from_slice(data);
                let at = self.early.partition_point(|early| early.offset <= offset);
                return self.early.insert(at, OutOfOrder { offset, data: copy, cut_len, is_fin, stamp });
            }
            match self.early.front() {
                _ if self.is_unsettled => self.settle(pool, out),
                Some(early) if early.offset < offset => self.give_up_hole(pool, out),
                _ => self.skip_to(offset, stamp, out),
            }
        }
        // A single old byte is a keep-alive.
        if offset < self.first && !self.saw_start && data.len() > 1 {
            match data.get(..(self.first - offset) as usize) {
                Some(earlier) => {
                    out(stamp, Piece::Earlier(earlier));
                    self.first = offset;
                }
                None => out(stamp, Piece::Stray(data.len() as u64)),
            }
        }
        self.hand_over(offset, (data, cut_len, is_fin), stamp, out);
        self.hand_over_early(pool, out);
    }

    /// Starts reading at the earliest byte known of, if reading has not started.
    pub fn settle(&mut self, pool: &mut Pool, out: &mut impl FnMut(Stamp, Piece<'_>)) {
        if std::mem::take(&mut self.is_unsettled) {
            self.next = self.first;
            self.hand_over_early(pool, out);
        }
    }

    /// Gives up the holes that will not be filled. `packets` counts the connection's packets since the last call.
    pub fn handle_time(&mut self, now_ns: i64, packets: u8, pool: &mut Pool, out: &mut impl FnMut(Stamp, Piece<'_>)) {
        while let Some(early) = self.early.front().filter(|_| !self.is_unsettled) {
            let (is_acked, waited_ns) = (self.acked >= Some(early.offset), now_ns - early.stamp.time_ns);
            self.waited_packets = if is_acked { self.waited_packets.saturating_add(packets) } else { 0 };
            let patience_ns = match self.acked {
                _ if is_acked => ACKED_WAIT_NS,
                Some(_) => UNACKED_WAIT_NS,
                None => ONE_WAY_WAIT_NS,
            };
            if waited_ns <= patience_ns && self.waited_packets <= ACKED_WAIT_PACKETS {
                return;
            }
            self.give_up_hole(pool, out);
        }
    }

    /// Hands over all that waits, since nothing more is expected.
    pub fn finish(&mut self, pool: &mut Pool, out: &mut impl FnMut(Stamp, Piece<'_>)) {
        self.settle(pool, out);
        while self.is_waiting() {
            self.give_up_hole(pool, out);
        }
        // A FIN that was not captured accounts for one.
        if let Some(acked) = self.acked.filter(|&acked| !self.has_ended && acked > self.next + 1) {
            self.skip_to(acked, self.stamp, out);
        }
        out(self.stamp, Piece::End);
    }

    fn give_up_hole(&mut self, pool: &mut Pool, out: &mut impl FnMut(Stamp, Piece<'_>)) {
        if let Some(&OutOfOrder { offset, stamp, .. }) = self.early.front() {
            self.skip_to(offset, stamp, out);
            self.hand_over_early(pool, out);
        }
    }

    fn skip_to(&mut self, offset: i64, stamp: Stamp, out: &mut impl FnMut(Stamp, Piece<'_>)) {
        self.stamp = self.stamp.max(stamp);
        out(self.stamp, Piece::Gap((offset - self.next) as u64, GapCause::NotCaptured));
        self.next = offset;
    }

    fn hand_over_early(&mut self, pool: &mut Pool, out: &mut impl FnMut(Stamp, Piece<'_>)) {
        while self.early.front().is_some_and(|early| early.offset <= self.next) {
            let early = self.early.pop_front().expect("one is there");
            self.hand_over(early.offset, (&early.data, early.cut_len, early.is_fin), early.stamp, out);
            pool.give_back(early.data);
            self.waited_packets = 0;
        }
        // The queue's own room is outside the budget, so it must not outlast its segments.
        if self.early.capacity() > 4 * self.early.len() {
            self.early.shrink_to(2 * self.early.len());
        }
    }

    fn hand_over(
        &mut self,
        offset: i64,
        (data, cut_len, is_fin): (&[u8], usize, bool),
        stamp: Stamp,
        out: &mut impl FnMut(Stamp, Piece<'_>),
    ) {
        let data_end = offset + data.len() as i64;
        let end = data_end + cut_len as i64;
        if end > self.next {
            self.stamp = self.stamp.max(stamp);
        }
        if data_end > self.next {
            out(self.stamp, Piece::Bytes(&data[(self.next - offset) as usize..]));
            self.next = data_end;
        }
        if end > self.next {
            out(self.stamp, Piece::Gap((end - self.next) as u64, GapCause::SnapLength));
            self.next = end;
        }
        if is_fin && end == self.next && !self.has_ended {
            self.has_ended = true;
            out(self.stamp.max(stamp), Piece::End);
        }
    }
}
