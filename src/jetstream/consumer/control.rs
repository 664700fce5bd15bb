//! What the API does to a consumer that exists: update, pause, unpin, reset and delete it.
//!
//! The stream logs each change. Where an advisory must wait for that commit, the change and its advisory are two calls.

use super::{Consumer, ConsumerContext, Replay};
use crate::base::ids::StreamSeq;
use crate::base::time::{Clock, SteadyTime};
use crate::jetstream::api::advisory::{Action, Advisory};
use crate::jetstream::api::message::status;
use crate::jetstream::api::{AckPolicy, ApiError, ConsumerConfig, GivenTime};
use crate::store::{Cursor, Store, Wait};

/// How an update changes a consumer.
#[derive(Debug, Clone, Copy)]
pub struct ConfigDiff {
    pub has_new_filter: bool,
    pub has_new_deliver_subject: bool,
    /// The pending and held messages must be counted again, which only a rebuild of the cursor does.
    needs_recount: bool,
}

impl ConfigDiff {
    /// Whether the stream must make the cursor that [`Consumer::take_over`] takes.
    pub fn needs_cursor(&self) -> bool {
        self.has_new_filter && !self.needs_recount
    }
}

impl Consumer {
    /// The consumer that is to replace this one under a new config. It has no state until it takes over.
    pub fn successor(&self, stream: &str, config: ConsumerConfig) -> Self {
        Self::new(stream, config, self.created, self.latest_until)
    }

    pub fn change_to(&self, new: &Self) -> ConfigDiff {
        let has_new_filter = self.filter.patterns() != new.filter.patterns();
        let has_open = self.progress.first_open_from(StreamSeq::NONE).is_some();
        ConfigDiff {
            has_new_filter,
            has_new_deliver_subject: self.config.deliver_subject != new.config.deliver_subject,
            needs_recount: has_new_filter && (has_open || self.progress.limits_subjects())
                || self.config.max_ack_pending_per_subject() != new.config.max_ack_pending_per_subject(),
        }
    }

    /// Goes on from where the consumer that this one replaces was, with `cursor` if the change needs one.
    /// [`Consumer::handle_update`] must follow if the stream is being served.
    pub fn take_over(&mut self, old: &mut Self, cursor: Option<Cursor>) {
        // If the answer has to wait for a recount, the request is tried again and finds nothing left to change.
        let needs_recount = old.change_to(self).needs_recount;
        self.cursor = cursor.or(old.cursor.take()).filter(|_| !needs_recount);
        self.progress = std::mem::take(&mut old.progress);
        self.keep_nak_delays(old);
        self.pulls = std::mem::take(&mut old.pulls);
        self.pulls.follow_config(&old.config, &self.config);
        self.push = std::mem::take(&mut old.push);
        self.replay = old.replay.take();
        self.resumes_at = old.resumes_at;
        self.has_started = old.has_started;
        match (&mut self.dead_letter_sender, old.dead_letter_sender.take()) {
            (Some(new), Some(old)) if new.subject() == old.subject() => *new = old,
            (Some(_), _) => {}
            (None, _) => self.progress.give_up_dead_letters(),
        }
    }

    /// A nak's delay is kept as a wait that ends at the right time, so a wait of another length must begin at another.
    fn keep_nak_delays(&mut self, old: &Self) {
        let delayed = self.progress.pending().iter_from(StreamSeq::NONE).filter(|it| it.is_delayed());
        for mut unacked in delayed.copied().collect::<Vec<_>>() {
            let change = self.ack_wait(unacked.deliveries).saturating_sub(old.ack_wait(unacked.deliveries));
            unacked.since = unacked.since.saturating_sub(change);
            self.progress.replace(unacked);
        }
    }

    /// The consumer has just been created or updated. Its inactivity timeout starts now.
    pub fn handle_registered(&mut self, cx: &mut ConsumerContext<'_>) {
        self.is_registered = true;
        self.active_at = cx.now();
        self.refresh_subscriber(cx);
    }

    /// Applies the new config to the pending messages, once the update is logged.
    pub fn handle_update(&mut self, cx: &mut ConsumerContext<'_>, change: ConfigDiff) {
        // What went to the old subject will not be acknowledged, and what is due may have had its last delivery.
        let pending = self.progress.pending().iter_from(StreamSeq::NONE);
        let due = pending.filter(|unacked| change.has_new_deliver_subject || unacked.is_due());
        for seq in due.map(|unacked| unacked.seq).collect::<Vec<_>>() {
            self.make_due(cx, seq);
        }
        cx.wake();
    }

    /// Pauses until a time of day, or resumes. Returns whether the config has changed.
    pub fn set_pause(&mut self, cx: &mut ConsumerContext<'_>, until: Option<GivenTime>) -> bool {
        let [old, new] = [self.config.pause_until, until].map(|time| time.map(|it| it.to_string()));
        if old == new {
            return false;
        }
        self.config.set_pause(until);
        self.config_json = serde_json::to_vec(&self.config).expect("a config serializes");
        self.resumes_at = self.end_of_pause(cx.clock()).filter(|&at| at > cx.now());
        cx.set_timer(self.deadline());
        cx.wake();
        true
    }

    pub(super) fn end_of_pause(&self, clock: Clock) -> Option<SteadyTime> {
        self.config.pause_until.map(|until| clock.timer_for(until.0))
    }

    /// Sends the advisory that says whether the consumer is paused.
    pub fn announce_pause(&mut self, cx: &mut ConsumerContext<'_>) {
        cx.advise(&Advisory::Pause {
            stream: cx.stream_name(),
            consumer: self.name(),
            paused: self.config.pause_remaining(cx.time_of_day()).is_positive(),
            pause_until: self.config.pause_until.unwrap_or_default(),
        });
    }

    /// Frees the pin at an administrator's request.
    pub fn unpin(&mut self, cx: &mut ConsumerContext<'_>, group: &str) -> Result<(), ApiError> {
        if !self.config.priority_groups.iter().any(|known| known == group) {
            return Err(ApiError::no_such_priority_group());
        }
        self.pulls.unpin(cx, &self.config, group, "admin");
        Ok(())
    }

    /// The last sequence up to which every message is settled. The consumer must have its cursor.
    pub fn ack_floor(&mut self, store: &Store) -> Result<StreamSeq, Wait> {
        self.progress.tighten_floor(store)?;
        Ok(self.progress.floor.seq)
    }

    /// Starts anew at `start`, with a cursor that was made from there.
    pub fn reset(&mut self, cx: &mut ConsumerContext<'_>, start: StreamSeq, cursor: Cursor) {
        self.progress.restart_at(start);
        self.begin_recount();
        self.cursor = Some(cursor);
        if let Some(replay) = &mut self.replay {
            *replay = Replay::new(replay.until());
        }
        cx.wake();
    }

    /// Has a consumer that is not being served deliver everything above its ack floor again.
    pub fn rewind_to_floor(&mut self) {
        if self.progress.floor.seq < self.progress.delivered.seq {
            self.progress.restart_at(self.progress.floor.seq.next());
            self.begin_recount();
        }
    }

    /// A mirror or a source has asked for this consumer again. It goes back to the first message that the reader has not
    /// confirmed, or to `wanted` if that is earlier. Returns whether it moved.
    ///
    /// Only a consumer that is acknowledged through flow control does so. A second call before a delivery changes nothing.
    pub fn rewind_for_reader(&mut self, now: SteadyTime, wanted: StreamSeq) -> bool {
        if self.config.ack_policy != AckPolicy::FlowControl {
            return false;
        }
        self.push.bind(now, None);
        let moves = self.progress.pending().len() > 0 || wanted <= self.progress.delivered.seq;
        if moves {
            self.progress.restart_at(wanted.min(self.progress.floor.seq.next()));
            self.cursor = None;
        }
        moves
    }

    /// Sends the advisory that the consumer has been created or deleted, unless it is hidden.
    pub fn announce(&self, cx: &mut ConsumerContext<'_>, action: Action) {
        if !self.config.direct {
            cx.advise(&Advisory::Consumer { stream: cx.stream_name(), consumer: self.name(), action });
        }
    }

    /// Tells the readers who wait on the consumer, and whoever watches for it, that it has gone.
    pub fn handle_deletion(self, cx: &mut ConsumerContext<'_>) {
        self.pulls.inboxes().for_each(|inbox| cx.send_status(inbox, status::CONSUMER_DELETED));
        // A mirror or a source hears of it at once, where another push subscriber only misses its heartbeats.
        if self.config.sourcing && self.push.is_bound() {
            cx.send_status(self.config.deliver_subject.as_bytes(), status::CONSUMER_DELETED);
        }
        self.announce(cx, Action::Delete);
    }
}
