//! A consumer's position in the store: how it follows the messages that come and go, which messages it still needs, and
//! how it is rebuilt after a restart or a change.

use super::{Consumer, ConsumerContext};
use crate::base::ids::StreamSeq;
use crate::jetstream::api::advisory::{Advisory, Delivery};
use crate::store::{Cursor, CursorBuilder, Found, Store, Wait, cost};

/// nats-server's words for a pending message that went for any reason but a purge.
const REMOVED_WHILE_PENDING: &[u8] = b"Message deleted by stream limits";

/// How far the rebuilding of a cursor has come. It may take several turns, during which the store must not change.
pub(super) struct CursorRebuild {
    /// How far the unsettled messages and the dead letters have been checked against the store.
    checked_until: StreamSeq,
    /// Where the count of the messages that are held back goes on, unless that count is done.
    recount_from: Option<StreamSeq>,
    builder: CursorBuilder,
}

impl Consumer {
    #[inline]
    pub fn has_cursor(&self) -> bool {
        self.cursor.is_some()
    }

    /// The messages that the consumer has yet to deliver for the first time. It is exact only with a cursor.
    #[inline]
    pub(super) fn undelivered_count(&self) -> u64 {
        let held_count = self.progress.subject_queues().map_or(0, |queues| queues.held_count());
        self.cursor.as_ref().map_or(0, Cursor::left) + held_count
    }

    /// Moves beyond a message that has had its first delivery.
    #[inline]
    pub(super) fn pass(&mut self, store: &Store, found: &Found) {
        let entry = &found.entry;
        if !self.holds_back(store, found)
            && let Some(cursor) = &mut self.cursor
        {
            cursor.pass(entry.seq);
        }
        if let Some(queues) = self.progress.subject_queues_mut() {
            queues.add_pending(store.subject(entry.subject), entry.seq);
        }
        if let Some(replay) = &mut self.replay {
            replay.handle_delivered(entry.time);
        }
    }

    /// Whether the cursor has passed over this message because its subject was at the limit, and it is still undelivered.
    #[inline]
    pub(super) fn holds_back(&self, store: &Store, Found { entry, .. }: &Found) -> bool {
        self.progress.subject_queues().is_some_and(|queues| queues.holds(store.subject(entry.subject), entry.seq))
    }

    /// Whether a stream that keeps messages for its consumers must keep this one, which matches the filter.
    #[inline]
    pub fn needs(&self, store: &Store, found: &Found) -> bool {
        let (seq, progress) = (found.entry.seq, &self.progress);
        let is_superseded = || seq <= self.latest_until && self.cursor.as_ref().is_some_and(|cursor| cursor.skips(seq));
        let is_ahead = seq > progress.delivered.seq && !is_superseded();
        is_ahead || progress.is_unsettled(seq) || progress.owes_dead_letter(seq) || self.holds_back(store, found)
    }

    /// Whether the consumer needs every message from this one on that matches its filter.
    pub fn needs_all_from(&self, seq: StreamSeq) -> bool {
        seq > self.progress.delivered.seq.max(self.latest_until)
    }

    /// The consumer needs no message before this one. `None` if it is known to need none at all.
    pub fn first_needed(&self) -> Option<StreamSeq> {
        let progress = &self.progress;
        let held = progress.subject_queues().and_then(|queues| queues.held_from());
        let ahead = self.cursor.as_ref().is_none_or(|cursor| cursor.left() > 0).then(|| progress.delivered.seq.next());
        [progress.first_open_from(StreamSeq::NONE), held, ahead].into_iter().flatten().min()
    }

    /// A message that matches the filter has been stored.
    #[inline]
    pub(super) fn handle_added(&mut self, seq: StreamSeq) {
        if let Some(cursor) = &mut self.cursor {
            cursor.handle_added(seq);
        }
    }

    /// A message that matches the filter is about to leave the store. [`Consumer::forget_message`] must follow.
    #[inline]
    pub(super) fn handle_removed(&mut self, store: &Store, Found { entry, .. }: &Found) {
        if let Some(cursor) = &mut self.cursor {
            cursor.handle_removed(entry.seq);
        }
        if let Some(queues) = self.progress.subject_queues_mut() {
            queues.handle_removed(store.subject(entry.subject), entry.seq);
        }
    }

    /// Stops waiting for the ack, or the dead letter, of a message that is about to leave the store.
    #[inline]
    pub(super) fn forget_message(&mut self, cx: &mut ConsumerContext<'_>, seq: StreamSeq, is_announced: bool) {
        if !self.progress.cancel_dead_letter(seq) && !self.progress.is_unsettled(seq) {
            return;
        }
        if let Some(unacked) = self.progress.settle(seq).filter(|_| is_announced) {
            let delivery = Delivery {
                stream: cx.stream_name(),
                consumer: self.name(),
                consumer_seq: unacked.consumer_seq.0,
                stream_seq: seq.0,
                deliveries: unacked.deliveries.into(),
            };
            cx.advise(&Advisory::Terminated { delivery, reason: REMOVED_WHILE_PENDING });
        }
        cx.mark_dirty();
        cx.wake();
    }

    /// A purge has removed every message before `first`. Returns whether the progress has changed.
    pub(super) fn handle_purge(&mut self, first: StreamSeq) -> bool {
        self.progress.skip_to(first)
    }

    /// Drops the cursor, after the store has changed in a way that it could not follow.
    pub(super) fn forget_cursor(&mut self) {
        self.cursor = None;
    }

    /// Has the limit on each subject follow the config. Unless nothing is pending or held back, the cursor must be
    /// rebuilt before the next delivery.
    pub(super) fn begin_recount(&mut self) {
        self.progress.begin_recount(self.config.max_ack_pending_per_subject(), &self.filter);
    }

    /// Starts to build the cursor of a consumer that has none.
    pub(super) fn begin_rebuild(&mut self) -> CursorRebuild {
        self.begin_recount();
        let builder = CursorBuilder::new(self.progress.delivered.seq.next(), self.latest_until);
        CursorRebuild { checked_until: StreamSeq::NONE, recount_from: Some(StreamSeq::NONE), builder }
    }

    /// Whether the cursor would have to scan far for few messages, so that it should list them instead.
    #[inline]
    pub(super) fn has_slow_cursor(&self, store: &Store) -> bool {
        self.cursor.as_ref().is_some_and(|cursor| store.should_list(cursor, &self.filter))
    }

    /// Starts to replace a slow cursor.
    pub(super) fn begin_listing(&self) -> CursorRebuild {
        let builder = CursorBuilder::to_list(self.cursor.as_ref().expect("only a cursor can be slow"));
        CursorRebuild { checked_until: StreamSeq::MAX, recount_from: None, builder }
    }

    /// Goes on with a rebuild, and on `Ok` has its cursor. It tells `outside_filter` of each unsettled message that the
    /// filter no longer matches.
    pub(super) fn continue_rebuild(
        &mut self,
        store: &Store,
        CursorRebuild { checked_until, recount_from, builder }: &mut CursorRebuild,
        mut outside_filter: impl FnMut(StreamSeq),
    ) -> Result<(), Wait> {
        while let Some(seq) = self.progress.first_open_from(checked_until.next()) {
            store.spend(cost::BLOCK)?;
            let subject = store.find(seq)?.map(|found| store.subject(found.entry.subject));
            *checked_until = seq;
            // A removal reaches the log before the progress that it changed, so the message may be gone.
            let Some(subject) = subject else {
                self.progress.forget(seq);
                continue;
            };
            if self.progress.pending().get(seq).is_some()
                && let Some(queues) = self.progress.subject_queues_mut()
            {
                queues.add_pending(subject, seq);
            }
            if !self.filter.matches(subject) {
                outside_filter(seq);
            }
        }
        let delivered = self.progress.delivered.seq;
        if let Some((queues, next)) = self.progress.subject_queues_mut().zip(recount_from.as_mut()) {
            queues.recount(store, next, delivered)?;
        }
        *recount_from = None;
        self.cursor = Some(store.build_cursor(builder, &self.filter)?);
        Ok(())
    }
}
