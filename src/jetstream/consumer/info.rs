//! What the API says of a consumer.

use super::{Consumer, ConsumerContext, Progress};
use crate::base::time::Timestamp;
use crate::jetstream::api::consumer::control::{FeatureState, GroupState};
use crate::jetstream::api::response::{ConsumerInfo, Position};
use crate::store::Wait;

impl Consumer {
    /// Brings the ack floor and the readers up to date, and then describes the consumer. It must have its cursor.
    pub fn describe(&mut self, cx: &mut ConsumerContext<'_>) -> Result<ConsumerInfo, Wait> {
        self.progress.tighten_floor(cx.store())?;
        self.prune_pulls(cx);
        self.refresh_subscriber(cx);
        Ok(self.info(cx.stream_name(), cx.time_of_day()))
    }

    /// Describes the consumer as it stands. Without a cursor, `num_pending` is too low.
    pub fn info(&self, stream: &str, now: Timestamp) -> ConsumerInfo {
        let Progress { delivered, floor, .. } = self.progress;
        let [delivered, ack_floor] = [delivered, floor].map(|mark| Position {
            consumer_seq: mark.consumer_seq.0,
            stream_seq: mark.seq.0,
            last_active: (mark.active_at != Timestamp::ZERO).then_some(mark.active_at),
        });
        let exhausted = if self.config.max_deliver == 1 { 0 } else { self.progress.exhausted_count() };
        ConsumerInfo {
            stream_name: stream.into(),
            name: self.config.name.clone(),
            created: self.created,
            config: Some(self.config.clone()),
            delivered,
            ack_floor,
            num_ack_pending: self.progress.pending().len(),
            num_redelivered: self.progress.pending().redelivered_count() + exhausted,
            num_waiting: self.pulls.len(),
            num_pending: self.undelivered_count(),
            push_bound: self.push.is_bound(),
            feature_state: self.feature_state(now),
            ts: now,
        }
    }

    fn feature_state(&self, now: Timestamp) -> FeatureState {
        let (pause_remaining, pin) = (self.config.pause_remaining(now), self.pulls.pin());
        // The groups share one pin, and nats-server lists only the first.
        let group = self.config.priority_groups.first().map(|group| GroupState {
            group: group.clone(),
            pinned_client_id: pin.map_or("", |pin| pin.id.as_str()).into(),
            pinned_ts: pin.map_or(Timestamp::ZERO, |pin| pin.since),
        });
        FeatureState {
            paused: pause_remaining.is_positive(),
            pause_remaining,
            priority_groups: group.into_iter().collect(),
            num_dead_letters_owed: self.progress.dead_letters().map_or(0, |letters| letters.len()),
        }
    }
}
