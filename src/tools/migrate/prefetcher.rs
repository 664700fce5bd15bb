//! Decides which "first message from this sequence on" to ask for next, so that many requests are under way and few
//! answers repeat another, however the messages lie. Messages come out once each and in order. It does no I/O.
//!
//! What is not known yet is cut into ranges that are expected to hold a few messages each, and a range has one request
//! under way. A dense stream costs a request per message, and a sparse one about a third more. Gaps that differ by
//! orders of magnitude at every turn leave few requests under way.

use std::collections::{BTreeMap, VecDeque};

/// Requests under way. nats-server drops all that it has queued once that is 10,000.
pub const WINDOW_MAX: usize = 256;
const WINDOW_MIN: usize = 2;
/// What the answers under way are expected to take, at most.
const WINDOW_BYTES: usize = 8 << 20;
/// With this much waiting for an earlier range, only the earliest goes on.
const HELD_BYTES_ENOUGH: usize = 16 << 20;
const MESSAGES_PER_RANGE: u64 = 8;
/// The median of this many gaps gives a range's width, so that one large gap does not.
const GAPS_KEPT: usize = 15;

/// Stretches of sequences: each one's first, and the one after its last.
type Stretches = BTreeMap<u64, u64>;

pub struct Prefetcher<T> {
    end: u64,
    unasked: Stretches,
    asked: Stretches,
    /// With their sizes.
    held: BTreeMap<u64, (T, usize)>,
    held_bytes: usize,
    gaps: VecDeque<u64>,
    /// It grows with each new message, and shrinks with each answer that is none.
    window: usize,
    window_max: usize,
    /// The largest of the recent answers.
    answer_bytes: usize,
}

impl<T> Prefetcher<T> {
    /// For the messages from `first` to `last`, of which there are about `count`.
    pub fn new(first: u64, last: u64, count: u64) -> Self {
        let end = last.saturating_add(1);
        Self {
            end,
            unasked: (first < end).then_some((first, end)).into_iter().collect(),
            asked: Stretches::new(),
            held: BTreeMap::new(),
            held_bytes: 0,
            gaps: [(end.saturating_sub(first) / count.max(1)).max(1)].into(),
            window: WINDOW_MIN,
            window_max: WINDOW_MAX,
            answer_bytes: 1,
        }
    }

    pub fn is_done(&self) -> bool {
        self.unasked.is_empty() && self.asked.is_empty() && self.held.is_empty()
    }

    /// No answer will come to what has been asked. From now on, no more than `window_max` requests are under way.
    pub fn start_over(&mut self, window_max: usize) {
        self.unasked.append(&mut self.asked);
        (self.window, self.window_max) = (WINDOW_MIN, window_max.clamp(1, WINDOW_MAX));
    }

    /// The sequence to ask from.
    pub fn poll_request(&mut self) -> Option<u64> {
        let (&first, &end) = self.unasked.first_key_value()?;
        let is_earliest = self.asked.first_key_value().is_none_or(|(&other, _)| first < other);
        let window = self.window.min(self.window_max).min(WINDOW_BYTES / self.answer_bytes).max(1);
        if self.asked.len() >= window || self.held_bytes >= HELD_BYTES_ENOUGH && !is_earliest {
            return None;
        }
        let mut gaps = Vec::from(self.gaps.clone());
        let gap = *gaps.select_nth_unstable((self.gaps.len() - 1) / 2).1;
        let range_end = first.saturating_add(gap.saturating_mul(MESSAGES_PER_RANGE)).min(end);
        self.unasked.remove(&first);
        self.unasked.extend((range_end < end).then_some((range_end, end)));
        self.asked.insert(first, range_end);
        Some(first)
    }

    /// `found` is the first message at or after `asked`, with its sequence and size.
    pub fn handle_answer(&mut self, asked: u64, found: Option<(u64, T, usize)>) {
        let Some(range_end) = self.asked.remove(&asked) else { return };
        let found = found.filter(|(seq, ..)| (asked..self.end).contains(seq));
        let known_end = found.as_ref().map_or(self.end, |(seq, ..)| seq + 1);
        self.unasked.extend((known_end < range_end).then_some((known_end, range_end)));
        while let Some((&first, &end)) = self.unasked.range(asked..known_end).next() {
            self.unasked.remove(&first);
            self.unasked.extend((known_end < end).then_some((known_end, end)));
        }
        let Some((seq, message, bytes)) = found.filter(|(seq, ..)| !self.held.contains_key(seq)) else {
            return self.window = self.window.saturating_sub(2).max(WINDOW_MIN);
        };
        self.window = (self.window + 1).min(WINDOW_MAX);
        self.answer_bytes = bytes.max(self.answer_bytes - self.answer_bytes / 32);
        if self.gaps.len() == GAPS_KEPT {
            self.gaps.pop_front();
        }
        self.gaps.push_back(known_end - asked);
        self.held_bytes += bytes;
        self.held.insert(seq, (message, bytes));
    }

    /// The next message, once no earlier one can turn up.
    pub fn poll_message(&mut self) -> Option<T> {
        let open = [&self.unasked, &self.asked].into_iter().filter_map(|it| it.keys().next().copied()).min();
        let (message, bytes) = self.held.first_entry().filter(|it| open.is_none_or(|open| *it.key() < open))?.remove();
        self.held_bytes -= bytes;
        Some(message)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// Each round trip answers all that was asked, in any order. Returns the requests and the round trips.
    fn copy(seqs: &BTreeSet<u64>, bytes: usize, rng: &mut fastrand::Rng) -> (usize, usize) {
        let mut prefetcher = Prefetcher::new(1, seqs.last().unwrap() + 5, seqs.len() as u64);
        let (mut copied, mut requests, mut trips) = (Vec::new(), 0, 0);
        while !prefetcher.is_done() {
            let mut asked: Vec<_> = std::iter::from_fn(|| prefetcher.poll_request()).collect();
            assert!(asked.len() * bytes <= WINDOW_BYTES.max(WINDOW_MIN * bytes));
            (requests, trips) = (requests + asked.len(), trips + 1);
            rng.shuffle(&mut asked);
            if trips == 20 {
                asked.truncate(3);
            }
            for from in asked {
                prefetcher.handle_answer(from, seqs.range(from..).next().map(|&seq| (seq, seq, bytes)));
                copied.extend(std::iter::from_fn(|| prefetcher.poll_message()));
                assert!(prefetcher.held_bytes <= HELD_BYTES_ENOUGH + 2 * WINDOW_BYTES);
            }
            if trips == 20 {
                prefetcher.start_over(WINDOW_MAX);
            }
        }
        assert!(copied.iter().eq(seqs));
        (requests, trips)
    }

    #[test]
    fn few_requests_and_round_trips_copy_any_stream() {
        const COUNT: usize = 5000;
        type Gap = fn(&mut fastrand::Rng, usize) -> u64;
        let shapes: [(&str, Gap, f64, usize); 6] = [
            ("dense", |_, _| 1, 1.06, 60),
            ("half gone", |rng, _| rng.u64(1..4), 1.2, 60),
            ("sparse", |rng, _| rng.u64(1..1 << 40), 1.35, 50),
            ("one far gap", |_, index| if index == 100 { 1 << 50 } else { 1 }, 1.1, 50),
            ("clusters", |_, index| if index % 100 == 0 { 1 << 30 } else { 1 }, 1.6, 10),
            ("every scale", |rng, _| 1 << rng.u32(..30), 1.9, 1),
        ];
        for (shape, gap, requests_per_message, messages_per_trip) in shapes {
            let (rng, mut seq) = (&mut fastrand::Rng::with_seed(1), 0);
            let seqs = (0..COUNT).map(|index| (seq += gap(rng, index), seq).1).collect();
            let (requests, trips) = copy(&seqs, 100, rng);
            assert!(requests as f64 <= requests_per_message * COUNT as f64, "{shape}: {requests} requests");
            assert!(trips <= COUNT / messages_per_trip, "{shape}: {trips} round trips");
        }
    }

    #[test]
    fn large_messages_keep_within_the_window() {
        copy(&(1..300).collect(), 1 << 20, &mut fastrand::Rng::with_seed(1));
    }
}
