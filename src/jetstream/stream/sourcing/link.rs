//! The connection to one origin.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::next_tick;
use crate::base::time::{Clock, Nanos, SECOND, SteadyTime, Timestamp};
use crate::jetstream::api::message::source_wire::{Delivered, Label, LastCopied, SourceKey};
use crate::jetstream::api::stream::source::Source;
use crate::jetstream::api::{ApiError, Renaming, SourcingMode};
use crate::jetstream::catalog::lineage::SourceStatus;
use crate::jetstream::stream::flow_control::inbox::Inbox;
use crate::jetstream::stream::state::source_history::{History, Position};
use crate::store::{Store, Wait};

/// The wait before the first new attempt. It doubles with each failure, up to the most.
const RETRY_AFTER: Nanos = Nanos::from_millis(50);
const RETRY_AFTER_MAX: Nanos = Nanos::from_secs(4);
/// An origin that has said nothing for this long is asked again.
const SILENCE_MAX: Nanos = Nanos::from_secs(10);
/// A request may wait this long for an origin's disk, or for its search for the start.
const ANSWER_WAIT_MAX: Nanos = Nanos::from_secs(30);

pub enum Phase {
    Down {
        retry_at: SteadyTime,
    },
    Asking {
        since: SteadyTime,
    },
    Up,
    /// The link holds all that it may, drops further deliveries, and asks for them again when it has room.
    Overrun,
}

pub struct Link {
    pub source: Source,
    pub label: Label,
    pub key: SourceKey,
    /// The name that the link asks for its consumer. The origin adds a suffix to that of a hidden one.
    pub stable_name: String,
    pub renamings: Vec<Renaming>,
    pub gauge: Arc<SourceStatus>,
    pub phase: Phase,
    failures: u32,
    heard_at: SteadyTime,
    error: Option<ApiError>,

    /// The subjects of the deliveries and of the answer to the link's request. Each is empty while it is not subscribed.
    pub deliver_subject: String,
    pub reply_subject: String,
    /// The name of the last consumer that the link had.
    pub consumer: String,
    pub ack_prefix: String,
    pub flow_prefix: String,
    pub takes_acks: bool,

    /// The consumer's sequence of the last delivery, and the messages that the origin had left then.
    pub received: u64,
    pub pending: u64,
    /// The last delivery that needs nothing more, and the last that the origin was told of.
    pub done: Delivered,
    pub confirmed: Delivered,
    /// Deliveries that the stream cannot take yet.
    pub held: Inbox,
    /// The reply subject of the last flow-control request, and how often it has been answered.
    pub flow_request: Vec<u8>,
    pub answers: u32,
    pub owes_answer: bool,
    pub is_busy: bool,

    /// How far a source has come.
    pub position: Position,
    /// A message that is later than this has not been copied before.
    pub copied_until: Option<Timestamp>,
    pub is_unlogged: bool,
}

impl Link {
    pub fn new(source: &Source, stable_name: String) -> Self {
        let label = source.label();
        Self {
            key: label.key(),
            stable_name,
            label,
            renamings: source.subject_transforms.iter().filter_map(|transform| transform.compile()).collect(),
            source: source.clone(),
            gauge: Arc::default(),
            phase: Phase::Down { retry_at: SteadyTime::ZERO },
            failures: 0,
            heard_at: SteadyTime::ZERO,
            error: None,
            deliver_subject: String::new(),
            reply_subject: String::new(),
            consumer: String::new(),
            ack_prefix: String::new(),
            flow_prefix: String::new(),
            takes_acks: false,
            received: 0,
            pending: 0,
            done: Delivered::default(),
            confirmed: Delivered::default(),
            held: Inbox::default(),
            flow_request: Vec::new(),
            answers: 0,
            owes_answer: false,
            is_busy: false,
            position: Position::default(),
            copied_until: None,
            is_unlogged: false,
        }
    }

    /// Takes what the log has. No group is open, so that is all that the source has done.
    pub fn resume(&mut self, logged: &History) {
        self.position = logged.position(self.key);
        self.copied_until = logged.copied_until(self.key);
        self.gauge.seq.store(self.position.span.last_seq(), Relaxed);
    }

    /// What an origin must have had, for the link to go on after it.
    pub fn last_copied(&self, role: SourcingMode, store: &Store) -> Result<Option<LastCopied>, Wait> {
        if role == SourcingMode::Source {
            return Ok(self.position.span.last_copied());
        }
        let totals = store.totals();
        let times = match store.find(totals.last_seq)? {
            Some(last) => last.entry.time..=last.entry.time,
            None if totals.last_time == Timestamp::ZERO => Timestamp::MIN..=Timestamp::MAX,
            // The last sequence may be one that the mirror passed over, and then this is only a bound.
            None => Timestamp::MIN..=totals.last_time,
        };
        let has_begun = totals.last_seq.0 >= self.source.opt_start_seq.max(1);
        Ok(has_begun.then_some(LastCopied { seq: totals.last_seq.0, times }))
    }

    /// Whether the link has dropped deliveries, for which it must ask again.
    pub fn has_dropped_some(&self) -> bool {
        matches!(self.phase, Phase::Overrun) && self.done.consumer_seq != self.received
    }

    /// Whether some delivery has yet to be stored.
    pub fn is_behind(&self) -> bool {
        !self.held.is_empty() || self.has_dropped_some()
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.source == other.source && self.stable_name == other.stable_name
    }

    /// The request that deletes the link's durable consumer, unless that is the user's or is known not to exist.
    pub fn deletion_of_durable(&self) -> Option<String> {
        let may_have_one = self.source.consumer.is_none() && (self.takes_acks || self.consumer.is_empty());
        may_have_one.then(|| self.source.request_subject("DELETE", &self.stable_name))
    }

    pub fn is_connected(&self) -> bool {
        matches!(self.phase, Phase::Up | Phase::Overrun)
    }

    /// When the link next has to act, unless its origin speaks.
    pub fn deadline(&self) -> SteadyTime {
        match self.phase {
            Phase::Down { retry_at } => retry_at,
            Phase::Asking { since } => next_tick(since + ANSWER_WAIT_MAX),
            Phase::Up | Phase::Overrun => next_tick(self.heard_at + SILENCE_MAX),
        }
    }

    /// Returns when to try again.
    pub fn back_off(&mut self, now: SteadyTime, is_cheap: bool) -> SteadyTime {
        let wait = ((1 << self.failures.min(8)) * RETRY_AFTER).min(RETRY_AFTER_MAX);
        let retry_at = if wait < SECOND / 2 { now + wait } else { next_tick(if is_cheap { now } else { now + wait }) };
        (self.phase, self.failures) = (Phase::Down { retry_at }, self.failures.saturating_add(1));
        retry_at
    }

    #[inline]
    pub fn hear(&mut self, clock: Clock) {
        self.failures = 0;
        self.note_contact(clock);
    }

    #[inline]
    pub fn note_contact(&mut self, clock: Clock) {
        self.heard_at = clock.now;
        self.gauge.heard_at.store(clock.time_of_day.0, Relaxed);
    }

    #[inline]
    pub fn show_lag(&self) {
        self.gauge.lag.store(self.pending.saturating_add(self.received - self.done.consumer_seq), Relaxed);
    }

    /// An error about the way to the origin stands until something has come that way.
    pub fn forget_refusal(&mut self, stream: &str) {
        if self.error.as_ref().is_some_and(|error| !error.is_about_setup()) {
            self.set_error(stream, None);
        }
    }

    /// Logs an error when it is new, and not at every attempt.
    #[inline]
    pub fn set_error(&mut self, stream: &str, error: Option<ApiError>) {
        if error != self.error {
            if let Some(error) = &error {
                tracing::warn!("Stream '{stream}' cannot copy '{}' for now: {:?}", self.source.name, error.description);
            }
            self.gauge.set_error(error.clone());
            self.error = error;
        }
    }
}
