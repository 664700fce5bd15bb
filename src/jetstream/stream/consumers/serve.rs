//! Shares a stream's slice of the turn between its consumers, and holds them back while the outputs or the disk lack room.

use crate::base::time::Nanos;
use crate::jetstream::consumer::{Activity, Consumer, ConsumerId, DELIVERY_COST, DeadLetterInterest, Stop};
use crate::jetstream::context::{Context, Subscribers};
use crate::jetstream::stream::{PACING_POLL, Stream};

/// A consumer makes way for the next after this many.
const DELIVERIES_IN_A_ROW_MAX: usize = 256;
/// Once the disk's margin is spent, a consumer with this many pending messages waits for acks.
const PENDING_ON_A_FULL_DISK_MAX: usize = 1000;
const FULL_DISK_POLL: Nanos = Nanos::from_millis(100);
/// A consumer that has expired while a long command holds the stream is looked at again this often.
const BUSY_RETRY: Nanos = Nanos::from_millis(50);

impl Stream {
    pub(in crate::jetstream::stream) fn fire_consumer_timers(&mut self, cx: &mut Context) {
        while !self.state.store().is_spent()
            && let Some(id) = self.state.consumers_mut().poll_timer(cx.now)
        {
            match self.with_consumer(cx, id, Consumer::handle_timeout) {
                Activity::Active => {}
                Activity::Expired if self.is_midway() || self.state.consumers().is_rebuilding() => {
                    self.state.consumers_mut().set_timer(id, cx.now + BUSY_RETRY);
                }
                Activity::Expired => self.consumer_manager().delete(cx, id),
            }
        }
    }

    /// Lets the consumers that are awake send, each in its turn, until the slice is over.
    pub(in crate::jetstream::stream) fn serve_consumers(
        &mut self,
        cx: &mut Context,
        subscribers: &mut impl Subscribers,
    ) {
        // Outputs reach connections only after this slice, so until then the stream cannot see those fill.
        let bytes_max = self.outbox.bytes() + cx.limits.delivery_window_bytes / 4;
        while !self.state.consumers().is_rebuilding()
            && self.outbox.bytes() <= bytes_max
            && self.state.store().spend(DELIVERY_COST).is_ok()
            && let Some(id) = self.state.consumers_mut().poll_awake()
        {
            match self.serve_consumer(cx, subscribers, id, bytes_max) {
                Stop::Idle | Stop::Drained | Stop::Declined => {}
                Stop::Wait if !self.state.store().is_spent() => self.state.consumers_mut().stall(id),
                Stop::Wait | Stop::Yield => self.state.consumers_mut().wake(id),
                Stop::Paced => {
                    self.state.consumers_mut().stall(id);
                    self.retry_at.get_or_insert(cx.now + PACING_POLL);
                }
            }
        }
    }

    #[inline]
    fn serve_consumer(
        &mut self,
        cx: &mut Context,
        subscribers: &mut impl Subscribers,
        id: ConsumerId,
        bytes_max: usize,
    ) -> Stop {
        if self.state.consumers()[id].has_dead_letters_to_send()
            && let Err(stop) = self.send_dead_letters(cx, id, bytes_max)
        {
            return stop;
        }
        let mut steps = 0;
        let stop = loop {
            match self.deliver_one(cx, subscribers, id, bytes_max) {
                Ok(()) => steps += 1,
                Err(stop) => break stop,
            }
            if steps == DELIVERIES_IN_A_ROW_MAX {
                break Stop::Yield;
            }
        };
        self.with_consumer(cx, id, |consumer, cx| consumer.handle_stop(cx, stop, steps > 0));
        stop
    }

    #[inline]
    fn deliver_one(
        &mut self,
        cx: &mut Context,
        subscribers: &mut impl Subscribers,
        id: ConsumerId,
        bytes_max: usize,
    ) -> Result<(), Stop> {
        self.state.consumers()[id].check_ready(cx.now)?;
        let (consumers, store, _) = self.state.split_consumers();
        consumers.ensure_quick_cursor(store, id)?;
        let next = self.with_consumer(cx, id, Consumer::peek)?;
        self.check_room_for_output(cx, bytes_max)?;
        if !next.is_redelivery() {
            self.check_room_for_progress(cx, id)?;
        }
        let removal = self.with_consumer(cx, id, |consumer, cx| consumer.deliver(cx, subscribers, &next))?;
        self.remove_for_consumer(cx, removal);
        Ok(())
    }

    #[cold]
    fn send_dead_letters(&mut self, cx: &mut Context, id: ConsumerId, bytes_max: usize) -> Result<(), Stop> {
        let interest = self.with_consumer(cx, id, Consumer::dead_letter_interest);
        while let Some(seq) = self.state.consumers_mut()[id].next_dead_letter() {
            self.state.store().spend(DELIVERY_COST)?;
            self.check_room_for_output(cx, bytes_max)?;
            let inbox = (interest == DeadLetterInterest::Stream).then(|| self.subscriptions.dead_letter_inbox(cx));
            let prefix = inbox.as_deref().unwrap_or_default();
            let removal = self.with_consumer(cx, id, |it, cx| it.send_dead_letter(cx, seq, interest, prefix))?;
            self.remove_for_consumer(cx, removal);
        }
        Ok(())
    }

    /// Whether the stream may add to its outputs in this slice, in which they may grow to `bytes_max`.
    #[inline]
    fn check_room_for_output(&self, cx: &Context, bytes_max: usize) -> Result<(), Stop> {
        if self.state.store().is_spent() || self.outbox.bytes() > bytes_max {
            return Err(Stop::Yield);
        }
        let window_bytes = cx.limits.delivery_window_bytes;
        let must_hold = self.state.store().required() > self.state.store().committed();
        if self.hold(cx).is_some()
            || cx.outputs.ready_bytes() > window_bytes
            || must_hold && cx.outputs.held_delivery_bytes() > window_bytes
        {
            return Err(Stop::Paced);
        }
        Ok(())
    }

    /// Whether the disk has room to record one more pending message of this consumer.
    #[inline]
    fn check_room_for_progress(&mut self, cx: &Context, id: ConsumerId) -> Result<(), Stop> {
        let pending = self.state.consumers()[id].progress().pending().len();
        if pending < PENDING_ON_A_FULL_DISK_MAX || self.state.store_mut().admit_progress(cx.now) {
            return Ok(());
        }
        self.retry_at.get_or_insert(cx.now + FULL_DISK_POLL);
        Err(Stop::Wait)
    }

    /// Tells the readers of every waiting pull that the server is shutting down.
    pub(in crate::jetstream::stream) fn end_all_pulls(&mut self, cx: &mut Context) {
        let mut stream = self.access();
        let (consumers, mut cx) = stream.lend_to_consumers(cx);
        consumers.handle_shutdown(&mut cx);
    }
}
