//! Counts the ages of messages and ids as the monotonic clock does, though their timestamps are times of day.
//!
//! When the time of day steps, the stream notes its last sequence and the size of the step. An earlier message then
//! counts as stored that much later or earlier, so no step makes it expire sooner or lets it stay longer.

use crate::base::ids::StreamSeq;
use crate::base::time::{Nanos, SECOND, Timestamp};

/// Beyond this many steps, the two oldest become one, by which their messages are the younger.
const STEPS_MAX: usize = 256;
/// Timestamps rise strictly, so they may run a little ahead of the clock.
const LEAD_MAX: Nanos = SECOND;

/// The time of day jumped by `size` while `last_seq` was its stream's last sequence.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct ClockStep {
    pub last_seq: StreamSeq,
    pub size: Nanos,
}

#[derive(Default)]
pub struct Ages {
    /// What to add to the timestamps up to each sequence and after the one before, in order of sequence.
    shifts: Vec<(StreamSeq, Nanos)>,
    /// The messages up to this sequence were already there at this time, whatever their timestamps say.
    seen: Option<(StreamSeq, Timestamp)>,
}

impl Ages {
    /// The time of day from which this message's age counts.
    #[inline]
    pub fn start(&self, seq: StreamSeq, timestamp: Timestamp) -> Timestamp {
        let shift = self.shifts.get(self.shifts.partition_point(|&(last_seq, _)| last_seq < seq));
        let start = timestamp.saturating_add(shift.map_or(Nanos::ZERO, |&(_, shift)| shift));
        self.seen.filter(|&(last_seq, _)| seq <= last_seq).map_or(start, |(_, seen_at)| start.min(seen_at))
    }

    pub fn handle_step(&mut self, ClockStep { last_seq, size }: ClockStep) {
        if self.shifts.last().is_none_or(|&(other, _)| other < last_seq) {
            self.shifts.push((last_seq, Nanos::ZERO));
        }
        for (_, shift) in &mut self.shifts {
            *shift = shift.saturating_add(size);
        }
        if let Some((_, seen_at)) = &mut self.seen {
            *seen_at = seen_at.saturating_add(size);
        }
        if self.shifts.len() > STEPS_MAX {
            let (_, oldest) = self.shifts.remove(0);
            self.shifts[0].1 = self.shifts[0].1.max(oldest);
        }
    }

    /// Call for the oldest message or id. If it is from the future, which a clock that was set back while the broker
    /// was down or another server's may have caused, all that the stream has now ages from now at the latest.
    #[inline]
    pub fn check_oldest(
        &mut self,
        (seq, timestamp): (StreamSeq, Timestamp),
        last_seq: StreamSeq,
        time_of_day: Timestamp,
    ) {
        if self.start(seq, timestamp) > time_of_day.saturating_add(LEAD_MAX) {
            self.seen = Some((last_seq, time_of_day));
        }
    }

    /// Steps that bring a new `Ages` to the same shifts.
    pub fn steps(&self) -> impl Iterator<Item = ClockStep> {
        let later = self.shifts.iter().skip(1).map(|&(_, shift)| shift).chain([Nanos::ZERO]);
        let pairs = self.shifts.iter().zip(later);
        pairs.map(|(&(last_seq, shift), later)| ClockStep { last_seq, size: shift.saturating_sub(later) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Nanos = Nanos::from_secs(86_400);

    #[test]
    fn a_jump_ahead_and_back_changes_no_age() {
        let (mut ages, mut copy) = (Ages::default(), Ages::default());
        ages.handle_step(ClockStep { last_seq: StreamSeq(1), size: DAY });
        assert_eq!(ages.start(StreamSeq(1), Timestamp(10)), Timestamp(10) + DAY);
        ages.handle_step(ClockStep { last_seq: StreamSeq(2), size: -DAY });
        ages.steps().for_each(|step| copy.handle_step(step));
        for ages in [ages, copy] {
            let starts =
                [(1, 10), (2, DAY.0 + 20), (3, 30)].map(|(seq, time)| ages.start(StreamSeq(seq), Timestamp(time)).0);
            assert_eq!(starts, [10, 20, 30]);
        }
    }

    #[test]
    fn a_message_from_the_future_ages_from_when_it_was_first_seen() {
        let mut ages = Ages::default();
        ages.check_oldest((StreamSeq(1), Timestamp(DAY.0)), StreamSeq(2), Timestamp(50));
        ages.check_oldest((StreamSeq(1), Timestamp(DAY.0)), StreamSeq(3), Timestamp(60));
        let starts = [(1, DAY.0), (2, 40), (3, 55)].map(|(seq, time)| ages.start(StreamSeq(seq), Timestamp(time)).0);
        assert_eq!(starts, [50, 40, 55]);
    }

    #[test]
    fn beyond_the_limit_of_steps_no_message_is_taken_for_older_than_it_is() {
        let mut ages = Ages::default();
        let size_after = |seq: u64| if seq.is_multiple_of(2) { DAY } else { -3 * DAY };
        let last = 2 * STEPS_MAX as u64;
        (1..=last).for_each(|seq| ages.handle_step(ClockStep { last_seq: StreamSeq(seq), size: size_after(seq) }));
        assert_eq!(ages.steps().count(), STEPS_MAX);
        assert!((1..=last).all(|seq| ages.start(StreamSeq(seq), Timestamp::ZERO)
            >= (seq..=last).map(size_after).fold(Timestamp::ZERO, |sum, size| sum + size)));
    }
}
