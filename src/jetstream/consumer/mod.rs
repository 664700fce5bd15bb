//! A consumer delivers a stream's messages to its readers, and delivers each again until it is acknowledged.
//!
//! A [`Consumer`] is a state machine that does no I/O, reads no clock and never changes the store. Events go in through
//! its `handle_*` methods, with a [`ConsumerContext`] that has the time and a read-only view of the stream. The consumer
//! puts its outputs in that context, and returns each [`Removal`] that it wants for the stream to carry out.
//!
//! | Module | Job |
//! | --- | --- |
//! | `delivery` | Which message goes next, and to whom |
//! | `acks` | Acks, naks and terminations, and redelivery |
//! | `pull`, `push` | The two kinds of reader: waiting requests and priority groups; a subscriber and flow control |
//! | `timers` | What happens when a deadline passes |
//! | `dead_letters` | Publishing the messages that the consumer has given up |
//! | `control` | Updates, pauses, resets and deletion |
//! | `cursor` | The position in the store, and which messages the consumer still needs |
//! | `progress` | The state that survives a restart |
//! | `table` | All the consumers of one stream, and which of them need attention |

mod acks;
mod context;
mod control;
mod cursor;
mod dead_letters;
mod delivery;
mod info;
mod progress;
mod pull;
mod push;
mod replay;
mod table;
#[cfg(test)]
mod tests;
mod timers;

pub use self::acks::Step;
pub use self::context::{ConsumerContext, Removal, StreamView};
pub use self::dead_letters::DeadLetterInterest;
use self::dead_letters::DeadLetterSender;
pub use self::delivery::{DELIVERY_COST, Stop};
pub use self::progress::{Progress, Unacked};
pub use self::pull::ImportedInbox;
use self::pull::Pulls;
pub use self::push::DeliverSubjects;
use self::push::Push;
use self::replay::Replay;
pub use self::table::{ConsumerId, ConsumerTable, OwnedConsumerTable};
pub use self::timers::Activity;
use super::address::CommandKind;
use super::api::{AckPolicy, AckSubject, ConsumerConfig, DeliverPolicy, PullRequest, ReplayPolicy};
use crate::base::ids::StreamSeq;
use crate::base::time::{Clock, MILLISECOND, Nanos, SteadyTime, Timestamp};
use crate::store::{Cursor, Filter, Reader};

/// A turn's time is read before its input is, so a wait that starts then is made this much longer, never to end early.
const TURN_SLACK: Nanos = MILLISECOND;

pub struct Consumer {
    config: ConsumerConfig,
    /// The config as it is logged, kept so that a checkpoint of many consumers is quick.
    config_json: Vec<u8>,
    created: Timestamp,
    filter: Filter,
    /// What the reply subjects of its deliveries start with.
    ack_prefix: String,
    /// Up to this sequence, the consumer delivers only the last message of each subject.
    latest_until: StreamSeq,
    progress: Progress,

    /// `None` after a restart, until it is first needed.
    cursor: Option<Cursor>,
    pulls: Pulls,
    push: Push,
    /// `None` unless the consumer keeps the original gaps between messages and has yet to catch up.
    replay: Option<Replay>,
    /// `None` unless the config names a subject for dead letters.
    dead_letter_sender: Option<Box<DeadLetterSender>>,
    /// When a reader last showed itself.
    active_at: SteadyTime,
    /// While this is false, the next timer looks for a subscriber and starts the inactivity timeout.
    is_registered: bool,
    /// No pending message is due for redelivery before this.
    redeliver_at: Option<SteadyTime>,
    /// The end of a pause, until that has been announced.
    resumes_at: Option<SteadyTime>,
    /// A consumer from the disk starts with its first timer.
    has_started: bool,
}

impl Consumer {
    /// A consumer that has delivered nothing. `config` has been checked.
    pub fn new(stream: &str, config: ConsumerConfig, created: Timestamp, latest_until: StreamSeq) -> Self {
        Self {
            filter: Filter::new(config.filters()),
            ack_prefix: AckSubject::prefix(stream, &config.name),
            config_json: serde_json::to_vec(&config).expect("a config serializes"),
            dead_letter_sender: config.dead_letter_subject().map(|subject| Box::new(DeadLetterSender::new(subject))),
            resumes_at: config.pause_until.map(|until| SteadyTime::starting_at(until.0)),
            config,
            created,
            latest_until,
            progress: Progress::default(),
            cursor: None,
            pulls: Pulls::default(),
            push: Push::default(),
            replay: None,
            active_at: SteadyTime::ZERO,
            is_registered: false,
            redeliver_at: Some(SteadyTime::ZERO),
            has_started: false,
        }
    }

    /// Has a new consumer carry on from progress that was made elsewhere.
    pub fn with_progress(self, progress: Progress) -> Self {
        Self { progress, ..self }
    }

    /// Starts a new consumer at `start`, with a cursor that was made from there. `last_seq` is the stream's.
    pub fn start_at(&mut self, clock: Clock, start: StreamSeq, cursor: Cursor, last_seq: StreamSeq) {
        let is_latest = self.config.deliver_policy == DeliverPolicy::LastPerSubject;
        self.progress = Progress::starting_at(cursor.first_listed().filter(|_| is_latest).unwrap_or(start));
        self.cursor = Some(cursor);
        self.begin_recount();
        self.start(clock, last_seq);
    }

    /// Sets up what depends on the moment at which a new or recovered consumer starts.
    fn start(&mut self, clock: Clock, last_seq: StreamSeq) {
        self.has_started = true;
        self.resumes_at = self.end_of_pause(clock).filter(|&at| at > clock.now);
        let replays = self.config.replay_policy == ReplayPolicy::Original && self.progress.delivered.seq < last_seq;
        self.replay = replays.then(|| Replay::new(last_seq));
    }

    #[inline]
    pub fn config(&self) -> &ConsumerConfig {
        &self.config
    }

    pub fn name(&self) -> &str {
        &self.config.name
    }

    pub fn config_json(&self) -> &[u8] {
        &self.config_json
    }

    pub fn created(&self) -> Timestamp {
        self.created
    }

    pub fn filter(&self) -> &Filter {
        &self.filter
    }

    /// Up to this sequence, the consumer delivers only the last message of each subject.
    pub fn latest_until(&self) -> StreamSeq {
        self.latest_until
    }

    #[inline]
    pub fn progress(&self) -> &Progress {
        &self.progress
    }

    pub fn into_progress(self) -> Progress {
        self.progress
    }

    /// Applies progress as [`Progress::write`] logged it. Returns `None` if the bytes are malformed.
    pub fn read_progress(&mut self, note: &mut Reader<'_>) -> Option<()> {
        self.progress.read(note)
    }

    /// Call once the changes to the progress have been logged, or need not be.
    pub fn mark_logged(&mut self) {
        self.progress.mark_logged();
    }

    /// The filters on which the consumer hears from its readers, each with the kind of command that comes there.
    pub fn subscriptions(&self, stream: &str) -> impl Iterator<Item = (String, CommandKind)> {
        let pulls = (PullRequest::subject(stream, self.name()), CommandKind::Pull);
        let acks = self.needs_acks().then(|| (AckSubject::filter(stream, self.name()), CommandKind::Ack));
        let flow = self.config.flow_control.then(|| (self.flow_control_prefix(stream) + "*", CommandKind::FlowControl));
        [pulls].into_iter().chain(acks).chain(flow)
    }

    #[inline]
    fn needs_acks(&self) -> bool {
        self.config.ack_policy != AckPolicy::None
    }

    /// Whether anybody could take a message now.
    #[inline]
    fn has_reader(&self) -> bool {
        !self.pulls.is_empty() || self.push.is_bound() && !self.push.is_window_full()
    }

    /// Whether serving the consumer might send something.
    #[inline]
    fn has_work(&self) -> bool {
        self.has_reader() || self.has_dead_letters_to_send()
    }
}
