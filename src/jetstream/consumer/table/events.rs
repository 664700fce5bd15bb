//! Hands events to the consumers of a table, and keeps the table's schedule in step with what they ask for.

use super::{ConsumerId, ConsumerTable};
use crate::base::ids::StreamSeq;
use crate::base::time::{Clock, Nanos, SteadyTime};
use crate::jetstream::consumer::context::TableUpdate;
use crate::jetstream::consumer::{Consumer, ConsumerContext};
use crate::store::{Found, Store, Wait};

/// What telling one consumer of a removal is charged.
const REMOVAL_COST_PER_CONSUMER: u32 = 4;

impl ConsumerTable {
    /// Has one consumer handle an event. Every method of [`Consumer`] that takes a context is called through this.
    #[inline]
    pub fn drive<T>(
        &mut self,
        cx: &mut ConsumerContext<'_>,
        id: ConsumerId,
        handle: impl FnOnce(&mut Consumer, &mut ConsumerContext<'_>) -> T,
    ) -> T {
        let outcome = handle(&mut self[id], cx);
        let TableUpdate { wake, is_dirty, timer, settled } = std::mem::take(&mut cx.update);
        if let Some(seq) = settled.filter(|_| !self.outside_filter.is_empty()) {
            self.outside_filter.remove(&(seq, id));
        }
        if is_dirty {
            self.schedule.mark_dirty(id);
        }
        if let Some(at) = timer {
            self.schedule.set_timer(id, at);
        }
        if wake {
            self.wake(id);
        }
        outcome
    }

    /// A message has been stored. `matching` are the consumers whose filters match it.
    #[inline]
    pub fn handle_added(&mut self, matching: &[ConsumerId], seq: StreamSeq) {
        for &id in matching {
            self[id].handle_added(seq);
            self.wake(id);
        }
    }

    /// A message is about to leave the store. If `is_announced`, each consumer that has it pending sends an advisory.
    #[inline]
    pub fn handle_removal(&mut self, cx: &mut ConsumerContext<'_>, found: &Found, is_announced: bool) {
        if self.members.is_empty() {
            return;
        }
        let (store, seq) = (cx.store(), found.entry.seq);
        let mut ids = std::mem::take(&mut self.scratch);
        self.matching(store.subject(found.entry.subject), &mut ids);
        store.charge(ids.len() as u32 * REMOVAL_COST_PER_CONSUMER);
        for &id in &ids {
            self[id].handle_removed(store, found);
        }
        if !self.outside_filter.is_empty() {
            self.take_outside_filter(seq, &mut ids);
        }
        for &id in &ids {
            self.drive(cx, id, |consumer, cx| consumer.forget_message(cx, seq, is_announced));
        }
        self.scratch = ids;
    }

    /// Adds to `ids` the consumers that may have this message unsettled outside their filter, and forgets that they do.
    fn take_outside_filter(&mut self, seq: StreamSeq, ids: &mut Vec<ConsumerId>) {
        while let Some(&(_, id)) = self.outside_filter.range((seq, ConsumerId::MIN)..=(seq, ConsumerId::MAX)).next() {
            self.outside_filter.remove(&(seq, id));
            if self.members.contains(id.index()) {
                ids.push(id);
            }
        }
    }

    /// Every message before `first` has gone. With `is_cleared`, the consumers have not been told of each removal.
    pub fn handle_purge(&mut self, first: StreamSeq, is_cleared: bool) {
        self.outside_filter = self.outside_filter.split_off(&(first, ConsumerId::MIN));
        if is_cleared {
            self.forget_cursors();
        }
        for id in self.ids().collect::<Vec<_>>() {
            if self[id].handle_purge(first) {
                self.schedule.mark_dirty(id);
            }
            self.wake(id);
        }
    }

    /// The time of day has jumped by `size`, and `clock` has the new one.
    pub fn handle_clock_step(&mut self, clock: Clock, size: Nanos) {
        for id in self.ids().collect::<Vec<_>>() {
            self[id].handle_clock_step(clock, size);
            self.schedule.mark_dirty(id);
            if let Some(at) = self[id].deadline() {
                self.schedule.set_timer(id, at);
            }
        }
    }

    /// Ends every waiting pull, because the server is shutting down.
    pub fn handle_shutdown(&mut self, cx: &mut ConsumerContext<'_>) {
        for id in self.ids().filter(|&id| !self[id].pulls.is_empty()).collect::<Vec<_>>() {
            self.drive(cx, id, Consumer::handle_shutdown);
        }
    }

    /// Has each consumer look for its subscriber again, and give a reader the usual time to come.
    pub fn forget_activity(&mut self) {
        for id in self.ids().collect::<Vec<_>>() {
            self[id].forget_activity();
            self.schedule.set_timer(id, SteadyTime::ZERO);
        }
    }

    /// Each consumer gets a new cursor when it next needs one.
    pub fn forget_cursors(&mut self) {
        self.members.iter_mut().for_each(|(_, member)| member.consumer.forget_cursor());
    }

    /// Gives a consumer its cursor, if it has none. After a wait, the table [is rebuilding](Self::is_rebuilding).
    #[inline]
    pub fn ensure_cursor(&mut self, store: &Store, id: ConsumerId) -> Result<(), Wait> {
        if self[id].has_cursor() {
            return Ok(());
        }
        self.rebuild = Some(Box::new((id, self[id].begin_rebuild())));
        self.continue_rebuild(store)
    }

    /// Does the same, and also replaces a cursor that would have to scan far for few messages.
    #[inline]
    pub fn ensure_quick_cursor(&mut self, store: &Store, id: ConsumerId) -> Result<(), Wait> {
        self.ensure_cursor(store, id)?;
        if !self[id].has_slow_cursor(store) {
            return Ok(());
        }
        self.rebuild = Some(Box::new((id, self[id].begin_listing())));
        self.continue_rebuild(store)
    }

    /// While a cursor is being rebuilt, the stream must take no command and serve no consumer.
    #[inline]
    pub fn is_rebuilding(&self) -> bool {
        self.rebuild.is_some()
    }

    #[cold]
    pub fn continue_rebuild(&mut self, store: &Store) -> Result<(), Wait> {
        let Some(&mut (id, ref mut rebuild)) = self.rebuild.as_deref_mut() else { return Ok(()) };
        let consumer = &mut self.members[id.index()].consumer;
        let outcome = consumer.continue_rebuild(store, rebuild, |seq| _ = self.outside_filter.insert((seq, id)));
        // The rebuild drops the messages that were removed without a note of it. A checkpoint may come while it waits,
        // and must not be ahead of the log.
        if consumer.progress().has_changed() {
            self.schedule.mark_dirty(id);
        }
        outcome?;
        self.rebuild = None;
        self.wake_stalled();
        Ok(())
    }
}
