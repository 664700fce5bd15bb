//! A consumer: a position in a stream, and the readers that it is shared between. Its stream drives it.

mod pending;
mod progress;
mod pulls;
mod push;
mod roster;

use std::collections::VecDeque;

use self::pending::PENDING_MAX;
pub use self::pending::Unacked;
pub use self::progress::Progress;
pub use self::pulls::{Inbox, Pull};
pub use self::push::Push;
pub use self::roster::{ConsumerId, Roster};
use super::Service;
use super::address::{Address, Door};
use super::schema::response::{ConsumerInfo, Position};
use super::schema::{AckPolicy, AckSubject, ConsumerConfig, PullRequest, Timestamp};
use crate::ids::StreamSeq;
use crate::store::{Cursor, Filter, MILLISECOND, Nanos};

/// A pull consumer outlives its `inactive_threshold` by this, so that a client which pulls at just that pace keeps it.
const INACTIVITY_GRACE: Nanos = 250 * MILLISECOND;
/// A turn's time is read before its input is, so a wait that starts then is made this much longer, never to end early.
const TURN_SLACK: Nanos = MILLISECOND;

pub struct Consumer {
    pub config: ConsumerConfig,
    /// Kept so that a checkpoint of many consumers is quick.
    pub config_json: Vec<u8>,
    pub created: Timestamp,
    pub filter: Filter,
    pub ack_prefix: String,
    /// Up to here it delivers only the last message of each subject.
    pub latest_until: StreamSeq,
    pub progress: Progress,
    /// `None` after a restart, until it is first needed.
    pub cursor: Option<Cursor>,
    pub pulls: VecDeque<Pull>,
    pub push: Push,
    /// When a reader last showed itself; 0 until its shard first sees it.
    pub active_at: Nanos,
    /// No pending message is due before this.
    pub redeliver_at: Option<Nanos>,
}

impl Consumer {
    pub fn new(stream: &str, config: ConsumerConfig, created: Timestamp, latest_until: StreamSeq) -> Self {
        Self {
            filter: Filter::new(config.filters()),
            ack_prefix: AckSubject::prefix(stream, &config.name),
            config_json: serde_json::to_vec(&config).expect("a config serializes"),
            config,
            created,
            latest_until,
            progress: Progress::default(),
            cursor: None,
            pulls: VecDeque::new(),
            push: Push::default(),
            active_at: 0,
            redeliver_at: Some(0),
        }
    }

    pub fn flow_control_prefix(&self, stream: &str) -> String {
        format!("$JS.FC.{stream}.{}.", self.config.name)
    }

    pub fn listen(&self, service: &Service, stream: &str, address: Address, is_on: bool) {
        let name = &self.config.name;
        service.listen(&PullRequest::subject(stream, name), address, Door::Pull, is_on);
        if self.needs_acks() {
            service.listen(&AckSubject::filter(stream, name), address, Door::Ack, is_on);
        }
        if self.config.flow_control {
            service.listen(&(self.flow_control_prefix(stream) + "*"), address, Door::FlowControl, is_on);
        }
    }

    /// Goes on from where the consumer that it replaces was. It keeps a cursor of its own.
    pub fn take_over(&mut self, old: &mut Self) {
        self.cursor = self.cursor.take().or(old.cursor.take());
        std::mem::swap(&mut self.progress, &mut old.progress);
        std::mem::swap(&mut self.pulls, &mut old.pulls);
        std::mem::swap(&mut self.push, &mut old.push);
    }

    #[inline]
    pub fn needs_acks(&self) -> bool {
        self.config.ack_policy != AckPolicy::None
    }

    /// Whether anybody could take a message now.
    #[inline]
    pub fn has_reader(&self) -> bool {
        !self.pulls.is_empty() || self.push.is_bound() && !self.push.is_window_full()
    }

    #[inline]
    pub fn is_at_pending_limit(&self) -> bool {
        let limit = usize::try_from(self.config.max_ack_pending).ok().filter(|&limit| limit > 0);
        self.progress.pending().len() >= limit.unwrap_or(PENDING_MAX).min(PENDING_MAX)
    }

    /// Whether a stream that keeps messages for its consumers must keep this one, which matches the filter.
    #[inline]
    pub fn needs(&self, seq: StreamSeq) -> bool {
        seq > self.progress.delivered.seq || self.progress.is_unsettled(seq)
    }

    /// How long an ack may take after this many deliveries.
    #[inline]
    pub fn ack_wait(&self, deliveries: u32) -> Nanos {
        let backoff = &self.config.backoff;
        *backoff.get(deliveries as usize - 1).or(backoff.last()).unwrap_or(&self.config.ack_wait)
    }

    #[inline]
    pub fn due_at(&self, unacked: &Unacked) -> Nanos {
        unacked.since.saturating_add(self.ack_wait(unacked.deliveries)).saturating_add(TURN_SLACK)
    }

    #[inline]
    pub fn redeliver_by(&mut self, at: Nanos) {
        self.redeliver_at = Some(self.redeliver_at.map_or(at, |earlier| earlier.min(at)));
    }

    pub fn is_out_of_deliveries(&self, unacked: &Unacked) -> bool {
        self.config.max_deliver > 0 && i64::from(unacked.deliveries) >= self.config.max_deliver
    }

    pub fn heartbeat_at(&self) -> Option<Nanos> {
        let interval = Some(self.config.idle_heartbeat).filter(|&interval| interval > 0 && self.push.is_bound())?;
        Some(self.push.last_sent_at.saturating_add(interval))
    }

    /// When it is deleted, unless a reader shows itself.
    pub fn expires_at(&self) -> Option<Nanos> {
        let threshold =
            Some(self.config.inactive_threshold).filter(|&threshold| threshold > 0 && !self.push.is_bound())?;
        let grace = if self.config.is_push() { 0 } else { INACTIVITY_GRACE };
        Some(self.active_at.saturating_add(threshold).saturating_add(grace))
    }

    pub fn deadline(&self) -> Option<Nanos> {
        let own = [self.redeliver_at, self.heartbeat_at(), self.expires_at()];
        own.into_iter().flatten().chain(self.pulls.iter().filter_map(Pull::deadline)).min()
    }

    /// It must have its cursor.
    pub fn info(&self, stream: &str, now: Nanos) -> ConsumerInfo {
        let Progress { delivered, floor, .. } = self.progress;
        let [delivered, ack_floor] = [delivered, floor].map(|mark| Position {
            consumer_seq: mark.consumer_seq.0,
            stream_seq: mark.seq.0,
            last_active: (mark.active_at != 0).then_some(Timestamp(mark.active_at)),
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
            num_pending: self.cursor.as_ref().map_or(0, Cursor::left),
            push_bound: self.push.is_bound(),
            ts: Timestamp(now),
        }
    }
}
