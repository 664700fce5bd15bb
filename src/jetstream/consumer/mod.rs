//! A consumer: a position in a stream, and the readers that it is shared between. Its stream drives it.

mod dead_letter_sender;
mod dead_letters;
mod filter_index;
mod info;
mod lanes;
mod pending;
mod progress;
mod pulls;
mod push;
mod replay;
mod table;

use std::collections::VecDeque;

use self::dead_letter_sender::DeadLetterSender;
pub use self::dead_letters::Letter;
use self::pending::PENDING_MAX;
pub use self::pending::Unacked;
pub use self::progress::Progress;
pub use self::pulls::{Inbox, Pin, Pull};
pub use self::push::Push;
pub use self::replay::Replay;
pub use self::table::{ConsumerId, ConsumerTable};
use super::address::{Address, CommandKind};
use super::api::{AckPolicy, AckSubject, ConsumerConfig, GivenTime, PriorityPolicy, PullRequest, ReplayPolicy};
use super::host::Host;
use crate::base::ids::StreamSeq;
use crate::base::time::{Clock, MILLISECOND, Nanos, SteadyTime, Timestamp};
use crate::store::{Cursor, Filter, Found, Store};

/// A pull consumer outlives its `inactive_threshold` by this, so that a client which pulls at just that pace keeps it.
const INACTIVITY_GRACE: Nanos = Nanos::from_millis(250);
/// A turn's time is read before its input is, so a wait that starts then is made this much longer, never to end early.
const TURN_SLACK: Nanos = MILLISECOND;
/// What flow control acknowledges is never overdue. This is a century, which a time can still be added to.
const FLOW_CONTROL_ACK_WAIT: Nanos = Nanos::from_secs(100 * 365 * 86_400);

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
    pub active_at: SteadyTime,
    /// No pending message is due before this.
    pub redeliver_at: Option<SteadyTime>,
    /// One from the disk starts with its first timer.
    pub has_started: bool,
    /// The end of its pause, until that has been announced.
    pub resumes_at: Option<SteadyTime>,
    pub pin: Option<Box<Pin>>,
    /// `None` once it has caught up.
    pub replay: Option<Replay>,
    /// `None` unless it has dead letters.
    pub dead_letter_sender: Option<Box<DeadLetterSender>>,
}

impl Consumer {
    pub fn new(stream: &str, config: ConsumerConfig, created: Timestamp, latest_until: StreamSeq) -> Self {
        Self {
            filter: Filter::new(config.filters()),
            ack_prefix: AckSubject::prefix(stream, &config.name),
            config_json: serde_json::to_vec(&config).expect("a config serializes"),
            dead_letter_sender: config.dead_letter_subject().map(|subject| Box::new(DeadLetterSender::new(subject))),
            resumes_at: config.pause_until.map(|until| SteadyTime::starting_at(until.0)),
            has_started: false,
            pin: None,
            replay: None,
            config,
            created,
            latest_until,
            progress: Progress::default(),
            cursor: None,
            pulls: VecDeque::new(),
            push: Push::default(),
            active_at: SteadyTime::ZERO,
            redeliver_at: Some(SteadyTime::ZERO),
        }
    }

    pub fn flow_control_prefix(&self, stream: &str) -> String {
        format!("$JS.FC.{stream}.{}.", self.config.name)
    }

    pub fn listen(&self, host: &dyn Host, stream: &str, address: Address, is_on: bool) {
        let name = &self.config.name;
        host.set_subscription(&PullRequest::subject(stream, name), address, CommandKind::Pull, is_on);
        if self.needs_acks() {
            host.set_subscription(&AckSubject::filter(stream, name), address, CommandKind::Ack, is_on);
        }
        if self.config.flow_control {
            host.set_subscription(&(self.flow_control_prefix(stream) + "*"), address, CommandKind::FlowControl, is_on);
        }
    }

    /// Goes on from where the consumer that it replaces was. It keeps a cursor of its own.
    pub fn take_over(&mut self, old: &mut Self) {
        self.cursor = self.cursor.take().or(old.cursor.take());
        std::mem::swap(&mut self.progress, &mut old.progress);
        self.keep_delays(old);
        std::mem::swap(&mut self.pulls, &mut old.pulls);
        std::mem::swap(&mut self.push, &mut old.push);
        (self.has_started, self.resumes_at, self.replay) = (old.has_started, old.resumes_at, old.replay.take());
        match (&mut self.dead_letter_sender, old.dead_letter_sender.take()) {
            (Some(new), Some(old)) if new.subject == old.subject => *new = old,
            (Some(_), _) => {}
            (None, _) => self.progress.give_up_letters(),
        }
        let ConsumerConfig { priority_policy, priority_groups, .. } = &self.config;
        let pins = *priority_policy == PriorityPolicy::PinnedClient;
        self.pin = old.pin.take().filter(|pin| pins && priority_groups.contains(&pin.group));
        for Pull { claim, .. } in &mut self.pulls {
            let name = claim.group.map(|place| &old.config.priority_groups[place as usize]);
            claim.group = priority_groups.iter().position(|group| Some(group) == name).map(|place| place as u32);
        }
        if *priority_policy == PriorityPolicy::Prioritized {
            self.pulls.make_contiguous().sort_by_key(|pull| pull.claim.rank());
        }
    }

    /// A nak's delay is kept as a wait that ends at the right time, so a wait of another length must begin at another.
    fn keep_delays(&mut self, old: &Self) {
        let delayed = self.progress.pending().iter_from(StreamSeq::NONE).filter(|it| it.is_delayed());
        for mut unacked in delayed.copied().collect::<Vec<_>>() {
            let change = self.ack_wait(unacked.deliveries).saturating_sub(old.ack_wait(unacked.deliveries));
            unacked.since = unacked.since.saturating_sub(change);
            self.progress.replace(unacked);
        }
    }

    /// For one that is new, or back from the disk. `last_seq` is its stream's.
    pub fn start(&mut self, clock: Clock, last_seq: StreamSeq) {
        self.has_started = true;
        self.resumes_at = self.end_of_pause(clock).filter(|&at| at > clock.now);
        let replays = self.config.replay_policy == ReplayPolicy::Original && self.progress.delivered.seq < last_seq;
        self.replay = replays.then(|| Replay::new(last_seq));
    }

    pub fn pause(&mut self, clock: Clock, until: Option<GivenTime>) {
        self.config.set_pause(until);
        self.config_json = serde_json::to_vec(&self.config).expect("a config serializes");
        self.resumes_at = self.end_of_pause(clock).filter(|&at| at > clock.now);
    }

    fn end_of_pause(&self, clock: Clock) -> Option<SteadyTime> {
        self.config.pause_until.map(|until| clock.timer_for(until.0))
    }

    /// The time of day has jumped by `size`, and `clock` has the new one. A pause follows it, and waits for acks do not.
    pub fn handle_clock_step(&mut self, clock: Clock, size: Nanos) {
        let is_announced = self.resumes_at.is_none();
        self.resumes_at = self.end_of_pause(clock).filter(|&at| at > clock.now || !is_announced);
        self.progress.shift_waits(size);
    }

    /// Has its lanes follow its config. Unless nothing is pending or held, a recount must come before it delivers.
    pub fn begin_recount(&mut self) {
        self.progress.begin_recount(self.config.max_ack_pending_per_subject(), &self.filter);
    }

    /// Puts a pull behind those that are to be served before it.
    #[inline]
    pub fn queue_pull(&mut self, pull: Pull) {
        if self.config.priority_policy == PriorityPolicy::Prioritized {
            self.pulls.insert(self.pulls.partition_point(|other| other.claim.rank() <= pull.claim.rank()), pull);
        } else {
            self.pulls.push_back(pull);
        }
    }

    /// Has the first pull make way for the others of its standing.
    #[inline]
    pub fn rotate_pulls(&mut self) {
        match self.config.priority_policy {
            PriorityPolicy::Prioritized => self.pulls.pop_front().into_iter().for_each(|pull| self.queue_pull(pull)),
            _ => self.pulls.rotate_left(1),
        }
    }

    /// The messages that it has yet to deliver for the first time. It must have its cursor.
    #[inline]
    pub fn undelivered_count(&self) -> u64 {
        self.cursor.as_ref().map_or(0, Cursor::left) + self.progress.lanes.as_ref().map_or(0, |it| it.held_count())
    }

    /// Moves beyond a message that has had its first delivery.
    #[inline]
    pub fn pass(&mut self, store: &Store, found: &Found) {
        let (entry, was_held) = (&found.entry, self.holds(store, found));
        self.cursor.iter_mut().filter(|_| !was_held).for_each(|cursor| cursor.pass(entry.seq));
        self.progress.lanes.iter_mut().for_each(|lanes| lanes.add_pending(store.subject(entry.subject), entry.seq));
        self.replay.iter_mut().for_each(|replay| replay.handle_delivered(entry.time));
    }

    /// It has caught up once it has to wait, with all delivered that was there at the start.
    #[inline]
    pub fn end_replay_if_caught_up(&mut self) {
        if let Some(Replay { until, .. }) = self.replay
            && (self.undelivered_count() == 0 || self.progress.delivered.seq >= until && !self.has_reader())
        {
            self.replay = None;
        }
    }

    /// The dead letter to send now.
    pub fn next_letter(&mut self) -> Option<StreamSeq> {
        self.dead_letter_sender.as_mut()?.next(self.progress.letters().unwrap_or(&Default::default()))
    }

    #[inline]
    pub fn has_letters_to_send(&self) -> bool {
        self.dead_letter_sender.as_ref().is_some_and(|dead_letter_sender| dead_letter_sender.has_work())
    }

    #[inline]
    pub fn has_work(&self) -> bool {
        self.has_reader() || self.has_letters_to_send()
    }

    /// A message that matches its filter is about to leave the store.
    #[inline]
    pub fn handle_removed(&mut self, store: &Store, Found { entry, .. }: &Found) {
        self.cursor.iter_mut().for_each(|cursor| cursor.handle_removed(entry.seq));
        if let Some(lanes) = &mut self.progress.lanes {
            lanes.handle_removed(store.subject(entry.subject), entry.seq);
        }
    }

    /// Whether it has passed over this message, and has yet to deliver it.
    #[inline]
    pub fn holds(&self, store: &Store, Found { entry, .. }: &Found) -> bool {
        self.progress.lanes.as_ref().is_some_and(|lanes| lanes.holds(store.subject(entry.subject), entry.seq))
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

    /// Whether it may deliver nothing new, because too much of what it has delivered is not settled.
    #[inline]
    pub fn is_at_pending_limit(&self) -> bool {
        let limit = usize::try_from(self.config.max_ack_pending).ok().filter(|&limit| limit > 0);
        self.progress.pending().len() >= limit.unwrap_or(PENDING_MAX).min(PENDING_MAX)
            || self.progress.has_given_up_too_many()
    }

    /// Whether a stream that keeps messages for its consumers must keep this one, which matches the filter.
    #[inline]
    pub fn needs(&self, store: &Store, found: &Found) -> bool {
        let (seq, progress) = (found.entry.seq, &self.progress);
        let is_superseded = || seq <= self.latest_until && self.cursor.as_ref().is_some_and(|cursor| cursor.skips(seq));
        let is_ahead = seq > progress.delivered.seq && !is_superseded();
        is_ahead || progress.is_unsettled(seq) || progress.owes(seq) || self.holds(store, found)
    }

    /// Whether it needs every message from this one on that matches its filter.
    pub fn needs_all_from(&self, seq: StreamSeq) -> bool {
        seq > self.progress.delivered.seq.max(self.latest_until)
    }

    /// It needs no message before this one. `None` if it is known to need none at all.
    pub fn first_needed(&self) -> Option<StreamSeq> {
        let progress = &self.progress;
        let held = progress.lanes.as_ref().and_then(|lanes| lanes.held_from());
        let ahead = self.cursor.as_ref().is_none_or(|cursor| cursor.left() > 0).then(|| progress.delivered.seq.next());
        [progress.first_open_from(StreamSeq::NONE), held, ahead].into_iter().flatten().min()
    }

    /// How long an ack may take after this many deliveries.
    #[inline]
    pub fn ack_wait(&self, deliveries: u32) -> Nanos {
        if self.config.ack_policy == AckPolicy::FlowControl {
            return FLOW_CONTROL_ACK_WAIT;
        }
        let backoff = &self.config.backoff;
        *backoff.get(deliveries as usize - 1).or(backoff.last()).unwrap_or(&self.config.ack_wait)
    }

    /// As a time of day.
    #[inline]
    pub fn due_at(&self, unacked: &Unacked) -> Timestamp {
        unacked.since.saturating_add(self.ack_wait(unacked.deliveries)).saturating_add(TURN_SLACK)
    }

    #[inline]
    pub fn redeliver_by(&mut self, at: SteadyTime) {
        self.redeliver_at = Some(self.redeliver_at.map_or(at, |earlier| earlier.min(at)));
    }

    pub fn is_out_of_deliveries(&self, unacked: &Unacked) -> bool {
        self.config.max_deliver > 0 && i64::from(unacked.deliveries) >= self.config.max_deliver
    }

    pub fn heartbeat_at(&self) -> Option<SteadyTime> {
        let interval =
            Some(self.config.idle_heartbeat).filter(|&interval| interval > Nanos::ZERO && self.push.is_bound())?;
        // Copies' heartbeats fall together, so that an idle shard wakes once for all of them.
        let last = self.push.last_sent_at;
        Some(if self.config.feeds_a_copy() { last.round_down(interval) } else { last }.saturating_add(interval))
    }

    /// When it is deleted, unless a reader shows itself.
    pub fn expires_at(&self) -> Option<SteadyTime> {
        let threshold = Some(self.config.inactive_threshold)
            .filter(|&threshold| threshold > Nanos::ZERO && !self.push.is_bound())?;
        let grace = if self.config.is_push() { Nanos::ZERO } else { INACTIVITY_GRACE };
        Some(self.active_at.saturating_add(threshold).saturating_add(grace))
    }

    pub fn deadline(&self) -> Option<SteadyTime> {
        let pin = self.pin.as_ref().map(|pin| pin.expires_at);
        let letters = self.dead_letter_sender.as_ref().and_then(|dead_letter_sender| dead_letter_sender.deadline());
        let own = [self.redeliver_at, self.heartbeat_at(), self.expires_at(), self.resumes_at, pin, letters];
        own.into_iter().flatten().chain(self.pulls.iter().filter_map(Pull::deadline)).min()
    }
}
