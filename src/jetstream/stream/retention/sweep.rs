//! Removes from an interest stream what was kept only for a consumer that has gone, or that wants it no longer.
//!
//! A sweep looks only at the messages that its consumer still needed, and the stream takes no command until it is over.
//! A restart finishes a sweep that was under way and starts no other: a message that nobody needs after a restart was
//! kept for a consumer in memory, or for one that a snapshot left out, and waits for that consumer to be made again.

use super::Removal;
use super::cleanup::{Sweep, SweepStep};
use crate::base::ids::StreamSeq;
use crate::jetstream::api::Retention;
use crate::jetstream::consumer::Consumer;
use crate::jetstream::context::Context;
use crate::jetstream::stream::Stream;
use crate::jetstream::stream::state::{Change, OwedSweep};
use crate::store::{Filter, Wait, cost};
use crate::subject::is_subset;

impl OwedSweep {
    pub fn of_everything() -> Self {
        Self { from: StreamSeq::NONE, patterns: Vec::new() }
    }

    /// A sweep over the messages that this consumer needs now, unless it is known to need none.
    pub fn of_consumer(consumer: &Consumer) -> Option<Self> {
        let patterns = consumer.filter().patterns().iter().map(|pattern| pattern.to_vec()).collect();
        consumer.first_needed().map(|from| Self { from, patterns })
    }
}

/// Whether `wide` matches every subject that `narrow` does. It may say no where several patterns do so only together.
fn covers(wide: &Filter, narrow: &Filter) -> bool {
    let is_covered = |narrow: &[u8]| wide.patterns().iter().any(|wide| is_subset(narrow, wide));
    wide.is_everything() || !narrow.is_everything() && narrow.patterns().iter().all(|pattern| is_covered(pattern))
}

impl Stream {
    /// Call it before the stream takes the config that makes it an interest stream.
    pub(in crate::jetstream::stream) fn add_sweep(&mut self, sweep: OwedSweep) {
        self.cleanup.add_sweep(&sweep);
        self.state.owe_sweep(sweep);
    }

    #[cold]
    pub(in crate::jetstream::stream) fn sweep(&mut self, cx: &mut Context) -> Result<(), Wait> {
        while let Some(mut sweep) = self.cleanup.sweeps.pop_front() {
            if let Err(Wait) = self.continue_sweep(cx, &mut sweep) {
                self.cleanup.sweeps.push_front(sweep);
                return Err(Wait);
            }
        }
        if !self.state.sweeps().is_empty() {
            self.state.change(Change::SweepsFinished);
        }
        Ok(())
    }

    fn continue_sweep(&mut self, cx: &mut Context, Sweep { filter, step }: &mut Sweep) -> Result<(), Wait> {
        // A crash may have taken the update that made this an interest stream.
        if self.state.config().retention != Retention::Interest {
            return Ok(());
        }
        if let SweepStep::Counting(builder) = step {
            let cursor = self.state.store().build_cursor(builder, filter)?;
            if self.state.consumers().len() == 0
                && cursor.left() > 0
                && cursor.left() == self.state.store().totals().messages
            {
                self.state.store_mut().clear();
                return Ok(());
            }
            *step = SweepStep::Removing(cursor);
        }
        let SweepStep::Removing(cursor) = step else { unreachable!("it has its cursor") };
        while let Some(found) = self.state.store().peek(cursor, filter)? {
            self.state.store().spend(cost::BLOCK)?;
            let seq = found.entry.seq;
            let Some(keeper) = self.consumer_needing(&found) else {
                cursor.pass(seq);
                self.remove(cx, &found, Removal::Silent);
                continue;
            };
            let keeper = &self.state.consumers()[keeper];
            self.state.store().charge((keeper.filter().patterns().len() * filter.patterns().len()) as u32);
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
    fn a_filter_covers_those_that_match_no_more() {
        let filter = |patterns: &[&str]| Filter::new(patterns);
        assert!(covers(&filter(&[]), &filter(&["a"])));
        assert!(covers(&filter(&["a.*", "b"]), &filter(&["a.x", "b"])));
        assert!(!covers(&filter(&["a.*"]), &filter(&["a.x", "b"])));
        assert!(!covers(&filter(&["a.>"]), &filter(&[])));
    }
}
