//! Drives the clients of one stream. It keeps many requests in flight, and knows what they have been promised.
//!
//! The clients send on connections of their own, which may be on different shards. All answers and deliveries go to one
//! inbox on the first connection, because no order could be seen between two sockets.

mod in_flight;
mod replies;

use std::ops::Range;
use std::time::Duration;

use fastrand::Rng;

use self::in_flight::{InFlight, Sent};
use super::audit::Confirmed;
use super::model::Model;
use super::ops::{Lookup, Op, StreamView};
use super::state::{Change, Config, ConsumerConfig, Retention, SLOTS, Serial};
use super::wire;
use super::workload::{Situation, Workload};
use crate::sim::Client;

/// A broker has fired its overdue timers this long after its start.
const TIMERS_FIRED_WITHIN: Duration = Duration::from_millis(1);
/// Consumer state and plain acks are promised to be on disk after this.
const FLUSH_TIME: Duration = Duration::from_millis(500);

/// What the broker has been put through, and so what it may be excused.
#[derive(Default)]
pub struct Conditions {
    pub now: Duration,
    pub is_traced: bool,
    /// A write or sync is going to fail in this life.
    pub will_fail: bool,
    /// The disk has failed an operation in this life.
    pub has_failed: bool,
    /// Requests sent until then may find the disk full.
    pub full_until: Option<Duration>,
    /// How long the server may leave what it has written unsynced.
    pub sync_interval: Option<Duration>,
}

impl Conditions {
    pub fn is_disk_sound(&self) -> bool {
        !self.has_failed && self.full_until.is_none()
    }
}

struct OpenPull {
    serial: Serial,
    left: usize,
    at: Duration,
}

#[derive(Clone, Copy, Default)]
struct MustSurvive {
    after_kill: Confirmed,
    after_power_cut: Confirmed,
}

enum Phase {
    /// What must have survived the crash has yet to be asked for.
    Restarted(Confirmed),
    Auditing(Confirmed, Option<StreamView>),
    Working,
    /// The stream has stopped after a disk error.
    Stopped,
}

pub struct Tester {
    pub name: String,
    /// Its own account, whose one user has the same name; `None` in `$G`.
    pub account: Option<String>,
    pub model: Model,
    pub workload: Workload,
    /// The message whose record has had a bit flipped.
    pub damaged: Option<Serial>,
    /// It sends nothing until then.
    pub resume_at: Duration,
    /// How many requests it keeps in flight.
    pub window: usize,
    /// Where its connections are among the world's clients.
    pub connections: Range<usize>,
    rng: Rng,
    phase: Phase,
    in_flight: InFlight,
    pulls: [Option<OpenPull>; SLOTS],
    /// The connection that subscribes to each push consumer, until the end of that subscription has been answered.
    subscribers: [Option<usize>; SLOTS],
    /// When it last sent or received anything.
    active_at: Duration,
    /// Requests to be made before any other.
    planned: Vec<Op>,
    confirmed: Confirmed,
    at_crash: MustSurvive,
    /// Damage has cost this message in this life.
    lost_seq: Option<u64>,
    last_serial: Serial,
}

impl Tester {
    /// Streams in accounts of their own all have the same name and subjects.
    pub fn new(number: u8, has_account: bool, seed: u64) -> Self {
        Self {
            name: format!("S{}", if has_account { 0 } else { number }),
            account: has_account.then(|| format!("A{number}")),
            model: Model::default(),
            workload: Workload::new(seed),
            damaged: None,
            resume_at: Duration::ZERO,
            window: 1,
            connections: 0..0,
            rng: Rng::with_seed(!seed),
            phase: Phase::Working,
            in_flight: InFlight::default(),
            pulls: Default::default(),
            subscribers: [None; SLOTS],
            active_at: Duration::ZERO,
            planned: Vec::new(),
            confirmed: Confirmed::default(),
            at_crash: MustSurvive::default(),
            lost_seq: None,
            last_serial: u64::from(number) * 1_000_000_000,
        }
    }

    /// Notes what the broker has promised so far. All that it receives from now on is what might have been.
    pub fn handle_crash(&mut self, conditions: &Conditions) {
        if self.is_auditing() {
            return self.at_crash = MustSurvive::default();
        }
        let older_than = |age: Duration| match conditions.is_disk_sound() {
            true => self.model.journal.partition_point(|(time, _)| *time + age <= conditions.now),
            false => 0,
        };
        let is_async = self.configs().any(|config| config.is_async);
        let after_kill = self.confirmed.raised_to(older_than(FLUSH_TIME));
        let interval = conditions.sync_interval.or(is_async.then_some(Duration::from_secs(1)));
        let after_power_cut = interval.map_or(after_kill, |interval| Confirmed::at(older_than(interval + FLUSH_TIME)));
        self.at_crash = MustSurvive { after_kill, after_power_cut };
    }

    /// After a shutdown, everything must be there.
    pub fn handle_shutdown(&mut self) {
        let all = Confirmed::at(self.model.journal.len());
        self.at_crash = MustSurvive { after_kill: all, after_power_cut: all };
    }

    pub fn handle_restart(&mut self, now: Duration, was_power_cut: bool) {
        let MustSurvive { after_kill, after_power_cut } = self.at_crash;
        self.phase = Phase::Restarted(if was_power_cut { after_power_cut } else { after_kill });
        // Until then the audit could find messages pending that have run out of deliveries since the crash.
        let has_max_deliver = self.consumer_configs().any(|config| config.max_deliver.is_some());
        self.resume_at = if has_max_deliver { now + TIMERS_FIRED_WITHIN } else { now };
        (self.confirmed, self.lost_seq, self.planned) = (Confirmed::default(), None, Vec::new());
    }

    /// All that the stream has had in this life.
    fn configs(&self) -> impl Iterator<Item = Config> {
        let changes = self.model.journal.iter();
        let later =
            changes.filter_map(|(_, it)| if let Change::Configured(config) = it { Some(*config) } else { None });
        self.model.base.config.into_iter().chain(later)
    }

    /// All that its consumers have had in this life.
    fn consumer_configs(&self) -> impl Iterator<Item = ConsumerConfig> {
        let later = self.model.journal.iter().filter_map(|(_, change)| match change {
            Change::ConsumerCreated(_, consumer) => Some(consumer.config),
            Change::ConsumerUpdated(_, config) => Some(*config),
            _ => None,
        });
        self.model.base.consumers.iter().flatten().map(|consumer| consumer.config).chain(later)
    }

    pub fn is_auditing(&self) -> bool {
        matches!(self.phase, Phase::Restarted(_) | Phase::Auditing(..))
    }

    pub fn has_stopped_stream(&self) -> bool {
        matches!(self.phase, Phase::Stopped)
    }

    /// Whether nothing more can arrive.
    pub fn is_idle(&self) -> bool {
        self.has_all_answers() && self.subscribers == [None; SLOTS]
    }

    fn has_all_answers(&self) -> bool {
        !self.is_auditing() && self.in_flight.is_empty() && self.pulls.iter().all(Option::is_none)
    }

    /// The slot of a push consumer that has a subscriber, and a message that it must deliver.
    fn owed_push(&self, conditions: &Conditions) -> Option<(usize, u64)> {
        // A damaged message may never come, and a full disk holds up consumers with many pending messages.
        if self.subscribers == [None; SLOTS] || self.damaged_seq().is_some() || conditions.full_until.is_some() {
            return None;
        }
        let is_push = |slot: usize| self.model.state.consumers[slot].as_ref().is_some_and(|it| it.config.is_push);
        let mut bound = (0..SLOTS).filter(|&slot| self.subscribers[slot].is_some() && is_push(slot));
        bound.find_map(|slot| Some((slot, self.model.owed(slot)?)))
    }

    /// Since when it has been owed an answer or a delivery.
    pub fn waiting_since(&self, conditions: &Conditions) -> Option<Duration> {
        let request = self.in_flight.iter().find(|sent| !sent.op.is_silent()).map(|sent| sent.at);
        let push = self.owed_push(conditions).map(|_| self.active_at);
        request.into_iter().chain(push).chain(self.pulls.iter().flatten().map(|pull| pull.at)).min()
    }

    pub fn restart_timeouts(&mut self, now: Duration) {
        self.in_flight.restart_timeouts(now);
        self.pulls.iter_mut().flatten().for_each(|pull| pull.at = now);
    }

    pub fn describe_wait(&self, conditions: &Conditions) -> String {
        let requests: Vec<_> = self.in_flight.ops().take(5).collect();
        format!("answers to {requests:?}, and the push of (consumer, message) {:?}", self.owed_push(conditions))
    }

    /// Has the newest messages read before the stream is changed again.
    pub fn plan_to_read(&mut self, newest: usize) {
        let is_direct = self.model.state.config.is_some_and(|config| config.allows_direct);
        let seqs = self.model.state.messages.keys().rev().take(newest);
        self.planned.extend(seqs.map(|&seq| Op::Get { lookup: Lookup::Seq(seq), is_direct }));
    }

    pub fn has_planned_requests(&self) -> bool {
        !self.planned.is_empty()
    }

    /// Sends as many requests as `budget` and its window allow.
    pub fn send_requests(&mut self, clients: &mut [Client], conditions: &Conditions, budget: &mut usize) {
        if conditions.now < self.resume_at {
            return;
        }
        if let Phase::Restarted(confirmed) = self.phase {
            self.phase = Phase::Auditing(confirmed, None);
            for op in [Op::Info, Op::Consumers] {
                self.send(clients, conditions, self.connections.start, op);
            }
        }
        while !self.is_auditing() && self.has_room() && (*budget > 0 || self.has_planned_requests()) {
            if let Some(op) = self.planned.pop() {
                self.send(clients, conditions, self.connections.start, op);
            } else if let Some((connection, op)) = self.generate(conditions) {
                *budget -= 1;
                self.send(clients, conditions, connection, op);
            } else if self.has_all_answers() {
                *budget -= 1;
            } else {
                break;
            }
        }
    }

    /// Sends what it takes to become idle: a request whose answer shows what became of the unanswered ones before it, or
    /// the end of a subscription that has had all that it is owed.
    pub fn flush(&mut self, clients: &mut [Client], conditions: &Conditions) {
        let is_dropped_by_failure = |op: &Op| matches!(op, Op::Ack { .. } | Op::Get { is_direct: true, .. });
        let is_unanswered = |op: &Op| op.is_silent() || conditions.will_fail && is_dropped_by_failure(op);
        if let Some(last) = self.in_flight.last().filter(|last| is_unanswered(&last.op)) {
            self.send(clients, conditions, last.connection, Op::Info);
        } else if self.in_flight.is_empty()
            && let Some((slot, connection)) = (0..SLOTS).find_map(|slot| Some((slot, self.subscribers[slot]?)))
            && self.owed_push(conditions).is_none()
        {
            self.send(clients, conditions, connection, Op::Unsubscribe(slot));
        }
    }

    fn has_room(&self) -> bool {
        let is_below_window = self.in_flight.len() < self.window;
        self.in_flight.last().is_none_or(|last| last.op.is_silent() || is_below_window && !last.is_barrier)
    }

    /// Whether a request changes which other requests the workload may make.
    fn is_barrier(&self, op: &Op) -> bool {
        let Some(old) = self.model.state.config else { return true };
        match op {
            Op::Create(_) | Op::Delete => true,
            Op::Update(new) => {
                (new.retention, new.allows_direct, new.id_window) != (old.retention, old.allows_direct, old.id_window)
            }
            Op::PutConsumer(slot, new) if old.retention == Retention::Interest => {
                self.model.state.consumers[*slot].as_ref().is_some_and(|it| it.config.filter != new.filter)
            }
            _ => false,
        }
    }

    /// The next request and its connection, unless answers must come first.
    fn generate(&mut self, conditions: &Conditions) -> Option<(usize, Op)> {
        let mut is_changing = [false; SLOTS];
        for op in self.in_flight.ops() {
            if let Op::PutConsumer(slot, _) | Op::DeleteConsumer(slot) | Op::Subscribe(slot) | Op::Unsubscribe(slot) =
                op
            {
                is_changing[*slot] = true;
            }
        }
        let situation = Situation {
            state: &self.model.state,
            serial: self.last_serial + 1,
            in_flight: self.in_flight.len(),
            publishes_in_flight: self.in_flight.ops().filter(|op| matches!(op, Op::Publish(_))).count() as u64,
            has_ack_in_flight: self.in_flight.ops().any(|op| matches!(op, Op::Ack { .. })),
            is_pulling: self.pulls.each_ref().map(Option::is_some),
            is_subscribed: self.subscribers.map(|subscriber| subscriber.is_some()),
            is_changing,
            may_read: !conditions.will_fail,
            damaged_seq: self.damaged_seq(),
        };
        let op = self.workload.next(&situation)?;
        if self.has_stopped_stream() && !matches!(op, Op::Publish(_) | Op::Info) {
            return None;
        }
        let required = if let Op::Unsubscribe(slot) = op { self.subscribers[slot] } else { None };
        let preferred = required.unwrap_or_else(|| self.rng.usize(self.connections.clone()));
        let connection = self.in_flight.connection_for(&op, self.is_barrier(&op), preferred)?;
        required.is_none_or(|required| required == connection).then_some((connection, op))
    }

    fn damaged_seq(&self) -> Option<u64> {
        self.model.state.seq_of(self.damaged?)
    }

    fn send(&mut self, clients: &mut [Client], conditions: &Conditions, connection: usize, op: Op) {
        self.last_serial += 1;
        self.active_at = conditions.now;
        let (serial, at) = (self.last_serial, conditions.now);
        if conditions.is_traced {
            println!("{at:?} {} sends {serial} on connection {connection}: {op:?}", self.name);
        }
        wire::write(&mut clients[connection].unread, &self.name, serial, &op).expect("it writes to memory");
        match op {
            Op::Pull { slot, batch, .. } => self.pulls[slot] = Some(OpenPull { serial, left: batch, at }),
            Op::Subscribe(slot) => self.subscribers[slot] = Some(connection),
            _ => {}
        }
        self.in_flight.push(Sent { serial, is_barrier: self.is_barrier(&op), op, at, connection });
    }
}
