//! Tracks the streams that rely on a journal: those with commits that are in it and not yet in their segments.

use std::collections::BTreeMap;

/// The most streams that are writing their segments at the journal's request. A stream's commits wait meanwhile, and
/// more at once would only make each wait longer.
const FLUSHES_MAX: usize = 8;

/// A stream's place among those of the journal's shard.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Writer(pub u16);

/// A place in a journal.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Position {
    pub write_number: u64,
    /// The total length of the writes before that one.
    pub bytes: u64,
}

struct Hold {
    writer: Writer,
    /// The write that has the stream's oldest entry.
    since: Position,
    /// The stream cannot write to its segment, for now or for good.
    is_stuck: bool,
}

#[derive(Default)]
pub struct Holds {
    /// By a serial number, and so oldest first. A stream has one at most.
    holds: BTreeMap<u64, Hold>,
    serial_by_writer: Vec<Option<u64>>,
    next_serial: u64,
    /// The streams with earlier serials have been asked to flush.
    asked_before: u64,
}

impl Holds {
    /// Replaces any hold that the stream had.
    pub fn add(&mut self, writer: Writer, since: Position) {
        self.release(writer);
        let index = usize::from(writer.0);
        self.serial_by_writer.resize(self.serial_by_writer.len().max(index + 1), None);
        self.serial_by_writer[index] = Some(self.next_serial);
        self.holds.insert(self.next_serial, Hold { writer, since, is_stuck: false });
        self.next_serial += 1;
    }

    #[inline]
    pub fn release(&mut self, writer: Writer) {
        if let Some(serial) = self.serial_by_writer.get_mut(usize::from(writer.0)).and_then(Option::take) {
            self.holds.remove(&serial);
        }
    }

    #[inline]
    pub fn set_stuck(&mut self, writer: Writer, is_stuck: bool) {
        let serial = self.serial_by_writer.get(usize::from(writer.0)).copied().flatten();
        if let Some(hold) = serial.and_then(|serial| self.holds.get_mut(&serial)) {
            hold.is_stuck = is_stuck;
        }
    }

    pub fn oldest(&self) -> Option<Position> {
        self.holds.first_key_value().map(|(_, hold)| hold.since)
    }

    fn asked(&self) -> impl Iterator<Item = &Hold> {
        self.holds.range(..self.asked_before).map(|(_, hold)| hold)
    }

    /// Whether a stream that was asked to flush cannot do so.
    pub fn is_stuck(&self) -> bool {
        self.asked().any(|hold| hold.is_stuck)
    }

    /// The next stream to ask to flush, among those whose holds began before the journal had written `bytes`.
    pub fn poll_older_than(&mut self, bytes: u64) -> Option<Writer> {
        let (&serial, hold) = self.holds.range(self.asked_before..).next()?;
        if hold.since.bytes >= bytes || self.asked().filter(|hold| !hold.is_stuck).count() >= FLUSHES_MAX {
            return None;
        }
        self.asked_before = serial + 1;
        Some(hold.writer)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_oldest_are_asked_once_and_a_few_at_a_time_and_a_stuck_one_takes_no_turn_from_the_others() {
        let mut holds = Holds::default();
        (0..20).for_each(|it| holds.add(Writer(it), Position { write_number: it.into(), bytes: it.into() }));
        let asked = |holds: &mut Holds| Vec::from_iter(std::iter::from_fn(|| Some(holds.poll_older_than(11)?.0)));
        assert_eq!(asked(&mut holds), [0, 1, 2, 3, 4, 5, 6, 7]);
        holds.release(Writer(0));
        holds.set_stuck(Writer(2), true);
        assert_eq!((asked(&mut holds), holds.is_stuck()), (vec![8, 9], true));
        (1..10).for_each(|it| holds.add(Writer(it), Position { write_number: 20, bytes: 20 }));
        assert_eq!((asked(&mut holds), holds.is_stuck()), (vec![10], false));
        assert_eq!(holds.oldest().unwrap().write_number, 10);
    }
}
