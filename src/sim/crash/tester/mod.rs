//! The one client of a stream. It keeps many requests in flight, and knows what it has been promised.

mod replies;

use std::collections::VecDeque;
use std::time::Duration;

use super::audit::Confirmed;
use super::model::Model;
use super::ops::{Lookup, Op, StreamView};
use super::state::{Change, Config, Retention, SLOTS, Serial};
use super::wire;
use super::workload::{Situation, Workload};
use crate::sim::Client;

/// Commands do not wait for an interest stream to drop what nobody needs, so a client does.
const SWEEP_TIME: Duration = Duration::from_secs(5);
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

struct Sent {
    serial: Serial,
    op: Op,
    at: Duration,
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
    pub window: usize,
    phase: Phase,
    sent: VecDeque<Sent>,
    pulls: [Option<OpenPull>; SLOTS],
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
            phase: Phase::Working,
            sent: VecDeque::new(),
            pulls: Default::default(),
            planned: Vec::new(),
            confirmed: Confirmed::default(),
            at_crash: MustSurvive::default(),
            lost_seq: None,
            last_serial: u64::from(number) * 1_000_000_000,
        }
    }

    /// Notes what the broker has promised so far. All that it hears from now on is what might have been.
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
        let sweeps = self.configs().any(|config| config.retention == Retention::Interest);
        self.resume_at = if sweeps { now + SWEEP_TIME } else { now };
        (self.confirmed, self.lost_seq, self.planned) = (Confirmed::default(), None, Vec::new());
    }

    /// All that the stream has had in this life.
    fn configs(&self) -> impl Iterator<Item = Config> {
        let changes = self.model.journal.iter();
        let later =
            changes.filter_map(|(_, it)| if let Change::Configured(config) = it { Some(*config) } else { None });
        self.model.base.config.into_iter().chain(later)
    }

    pub fn is_auditing(&self) -> bool {
        matches!(self.phase, Phase::Restarted(_) | Phase::Auditing(..))
    }

    pub fn has_stopped_stream(&self) -> bool {
        matches!(self.phase, Phase::Stopped)
    }

    pub fn is_idle(&self) -> bool {
        !self.is_auditing() && self.sent.is_empty() && self.pulls.iter().all(Option::is_none)
    }

    /// When the oldest request that is owed an answer was sent.
    pub fn waiting_since(&self) -> Option<Duration> {
        let sent = self.sent.iter().find(|sent| !sent.op.is_silent()).map(|sent| sent.at);
        sent.into_iter().chain(self.pulls.iter().flatten().map(|pull| pull.at)).min()
    }

    pub fn wait_anew(&mut self, now: Duration) {
        self.sent.iter_mut().for_each(|sent| sent.at = now);
        self.pulls.iter_mut().flatten().for_each(|pull| pull.at = now);
    }

    pub fn unanswered(&self) -> Vec<&Op> {
        self.sent.iter().map(|sent| &sent.op).take(5).collect()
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
    pub fn send_requests(&mut self, client: &mut Client, conditions: &Conditions, budget: &mut usize) {
        if conditions.now < self.resume_at {
            return;
        }
        if let Phase::Restarted(floor) = self.phase {
            self.phase = Phase::Auditing(floor, None);
            [Op::Info, Op::Consumers].into_iter().for_each(|op| self.send(client, conditions, op));
        }
        while !self.is_auditing() && self.has_room() && (*budget > 0 || self.has_planned_requests()) {
            let Some(op) = self.planned.pop().or_else(|| self.generate(conditions).inspect(|_| *budget -= 1)) else {
                *budget -= usize::from(self.is_idle());
                if self.is_idle() { continue } else { break }
            };
            self.send(client, conditions, op);
        }
    }

    /// Asks for something with an answer, if that is the only way to learn what became of the requests before it.
    pub fn flush(&mut self, client: &mut Client, conditions: &Conditions) {
        let is_dropped_by_failure = |op: &Op| matches!(op, Op::Ack { .. } | Op::Get { is_direct: true, .. });
        let is_unanswered = |op: &Op| op.is_silent() || conditions.will_fail && is_dropped_by_failure(op);
        if self.sent.back().is_some_and(|last| is_unanswered(&last.op)) {
            self.send(client, conditions, Op::Info);
        }
    }

    fn has_room(&self) -> bool {
        let is_interest = self.model.state.config.is_some_and(|config| config.retention == Retention::Interest);
        let is_barrier = |op: &Op| match op {
            Op::Create(_) | Op::Delete => true,
            Op::Update(config) => is_interest != (config.retention == Retention::Interest),
            Op::DeleteConsumer(_) => is_interest,
            _ => false,
        };
        self.sent
            .back()
            .is_none_or(|last| last.op.is_silent() || self.sent.len() < self.window && !is_barrier(&last.op))
    }

    fn generate(&mut self, conditions: &Conditions) -> Option<Op> {
        let ops = || self.sent.iter().map(|sent| &sent.op);
        let changes =
            |slot| ops().any(|op| matches!(op, Op::PutConsumer(it, _) | Op::DeleteConsumer(it) if *it == slot));
        let situation = Situation {
            state: &self.model.state,
            serial: self.last_serial + 1,
            in_flight: self.sent.len(),
            publishes_in_flight: ops().filter(|op| matches!(op, Op::Publish(_))).count() as u64,
            is_pulling: self.pulls.each_ref().map(Option::is_some),
            is_changing: std::array::from_fn(changes),
            may_pull: !conditions.will_fail,
            damaged_seq: self.damaged_seq(),
        };
        let op = self.workload.next(&situation)?;
        let is_allowed = !self.has_stopped_stream() || matches!(op, Op::Publish(_) | Op::Info);
        is_allowed.then_some(op)
    }

    fn damaged_seq(&self) -> Option<u64> {
        self.model.state.seq_of(self.damaged?)
    }

    fn send(&mut self, client: &mut Client, conditions: &Conditions, op: Op) {
        self.last_serial += 1;
        let (serial, at) = (self.last_serial, conditions.now);
        if conditions.is_traced {
            println!("{at:?} {} sends {serial} {op:?}", self.name);
        }
        wire::write(&mut client.unread, &self.name, serial, &op).expect("it writes to memory");
        if let Op::Pull { slot, batch, .. } = op {
            self.pulls[slot] = Some(OpenPull { serial, left: batch, at });
        }
        self.sent.push_back(Sent { serial, op, at });
    }
}
