//! Removes from an interest stream what was kept only for a consumer that has gone, or that wants it no longer.
//!
//! A sweep looks only at the messages that its consumer still needed, and the stream takes no command until it is over.
//! A restart finishes a sweep that was under way and starts no other: a message that nobody needs after a restart was
//! kept for a consumer in memory, or for one that a snapshot left out, and waits for that consumer to be made again.

use std::collections::VecDeque;

use super::Removal;
use crate::base::ids::StreamSeq;
use crate::jetstream::api::Retention;
use crate::jetstream::consumer::Consumer;
use crate::jetstream::context::Context;
use crate::jetstream::stream::Stream;
use crate::store::{Cursor, Filter, Put, Reader, Store, Survey, Wait, cost};
use crate::subject::is_subset;

/// The kind of its notes.
pub const SWEEP: u64 = 15;

pub struct Sweep {
    filter: Filter,
    from: StreamSeq,
    step: Step,
}

enum Step {
    Counting(Box<Survey>),
    Removing(Cursor),
}

impl Sweep {
    fn new(filter: Filter, from: StreamSeq) -> Self {
        Self { filter, from, step: Step::Counting(Box::new(Survey::new(from, StreamSeq::NONE))) }
    }

    pub fn of_everything() -> Self {
        Self::new(Filter::default(), StreamSeq::NONE)
    }

    /// Over the messages that this consumer needs now, unless it is known to need none.
    pub fn of_consumer(consumer: &Consumer) -> Option<Self> {
        consumer.first_needed().map(|from| Self::new(Filter::new(consumer.filter().patterns()), from))
    }

    fn write(&self, note: &mut Vec<u8>) {
        note.put(SWEEP);
        note.put(self.from.0);
        self.filter.patterns().iter().for_each(|pattern| note.put_bytes(pattern));
    }
}

/// The sweeps that a stream owes, oldest first: at most one for each consumer that went within a slice of a turn.
#[derive(Default)]
pub struct Sweeps {
    owed: VecDeque<Sweep>,
    /// The log has some of them, and has yet to hear that they are finished.
    is_logged: bool,
}

impl Sweeps {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.owed.is_empty()
    }

    fn push(&mut self, store: &mut Store, sweep: Sweep, is_durable: bool) {
        if is_durable {
            store.note(|note| sweep.write(note));
            self.is_logged = true;
        }
        self.owed.push_back(sweep);
    }

    fn finish_first(&mut self, store: &mut Store) {
        self.owed.pop_front();
        if self.owed.is_empty() && std::mem::take(&mut self.is_logged) {
            store.note(|note| note.put(SWEEP));
        }
    }

    /// What a checkpoint holds of them.
    pub fn notes(&self) -> impl Iterator<Item = Vec<u8>> {
        self.owed.iter().filter(|_| self.is_logged).map(|sweep| {
            let mut note = Vec::new();
            sweep.write(&mut note);
            note
        })
    }

    /// Applies what follows the kind of a note.
    pub fn read(&mut self, note: &mut Reader<'_>) -> Option<()> {
        if note.is_empty() {
            *self = Self::default();
            return Some(());
        }
        let from = StreamSeq(note.number()?);
        let mut patterns = Vec::new();
        while !note.is_empty() {
            patterns.push(note.bytes()?);
        }
        self.owed.push_back(Sweep::new(Filter::new(patterns), from));
        self.is_logged = true;
        Some(())
    }
}

/// Whether `wide` matches every subject that `narrow` does. It may say no where several patterns do so only together.
fn covers(wide: &Filter, narrow: &Filter) -> bool {
    let is_covered = |narrow: &[u8]| wide.patterns().iter().any(|wide| is_subset(narrow, wide));
    wide.is_everything() || !narrow.is_everything() && narrow.patterns().iter().all(|pattern| is_covered(pattern))
}

impl Stream {
    /// Call before the change that calls for it is logged. Without that change, a sweep finds every message needed.
    pub(in crate::jetstream::stream) fn owe_sweep(&mut self, sweep: Option<Sweep>) {
        if let Some(sweep) = sweep.filter(|_| self.config.retention == Retention::Interest) {
            // After a crash, it could not tell what the consumers in memory had needed.
            let is_durable = !self.consumers.has_any_in_memory();
            self.sweeps.push(&mut self.store, sweep, is_durable);
        }
    }

    #[cold]
    pub(in crate::jetstream::stream) fn sweep(&mut self, cx: &mut Context) -> Result<(), Wait> {
        while let Some(mut sweep) = self.sweeps.owed.pop_front() {
            let outcome = self.continue_sweep(cx, &mut sweep);
            self.sweeps.owed.push_front(sweep);
            outcome?;
            self.sweeps.finish_first(&mut self.store);
        }
        Ok(())
    }

    fn continue_sweep(&mut self, cx: &mut Context, Sweep { filter, step, .. }: &mut Sweep) -> Result<(), Wait> {
        // A crash may have taken the update that made this an interest stream.
        if self.config.retention != Retention::Interest {
            return Ok(());
        }
        if let Step::Counting(survey) = step {
            let cursor = self.store.survey(survey, filter)?;
            if self.consumers.len() == 0 && cursor.left() > 0 && cursor.left() == self.store.totals().messages {
                self.store.clear();
                return Ok(());
            }
            *step = Step::Removing(cursor);
        }
        let Step::Removing(cursor) = step else { unreachable!("it has its cursor") };
        while let Some(found) = self.store.peek(cursor, filter)? {
            self.store.spend(cost::BLOCK)?;
            let seq = found.entry.seq;
            let Some(keeper) = self.keeper_of(&found) else {
                cursor.pass(seq);
                self.remove(cx, &found, Removal::Silent);
                continue;
            };
            let keeper = &self.consumers[keeper];
            self.store.charge((keeper.filter().patterns().len() * filter.patterns().len()) as u32);
            if keeper.needs_all_from(seq) && covers(keeper.filter(), filter) {
                break;
            }
            cursor.pass(seq);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn its_notes_bring_back_what_is_owed_until_one_says_that_all_is_finished() {
        let (mut sweeps, store) = (Sweeps::default(), &mut Store::in_memory());
        sweeps.push(store, Sweep::new(Filter::new(["a.*", "b"]), StreamSeq(7)), true);
        sweeps.push(store, Sweep::of_everything(), true);
        let mut copy = Sweeps::default();
        for note in sweeps.notes() {
            let note = &mut Reader(&note);
            assert_eq!(note.number(), Some(SWEEP));
            copy.read(note).unwrap();
        }
        let owed: Vec<_> = copy.owed.iter().map(|sweep| (sweep.from.0, sweep.filter.patterns().concat())).collect();
        assert_eq!(owed, [(7, b"a.*b".to_vec()), (0, Vec::new())]);
        copy.read(&mut Reader(b"")).unwrap();
        assert!(copy.is_empty());
    }

    #[test]
    fn a_filter_covers_those_that_match_no_more() {
        let filter = |patterns: &[&str]| Filter::new(patterns);
        assert!(covers(&filter(&[]), &filter(&["a"])));
        assert!(covers(&filter(&["a.*", "b"]), &filter(&["a.x", "b"])));
        assert!(!covers(&filter(&["a.*"]), &filter(&["a.x", "b"])));
        assert!(!covers(&filter(&["a.>"]), &filter(&[])));
    }
}
