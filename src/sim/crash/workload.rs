//! Makes up requests. It leaves out only those whose outcome would depend on a race that no client can observe.

use std::rc::Rc;

use fastrand::Rng;

use super::ops::{AckKind, Extent, Lookup, Op};
use super::state::{
    Acks, Config, ConsumerConfig, Filter, GROUPS, Guard, ITEMS, Publish, Retention, SLOTS, SUBJECTS, Serial, Start,
    State,
};
use super::wire::{self, TAG_BYTES};

/// Ids that may be used again.
const IDS_KEPT: usize = 24;
/// A stream with more is purged, or every restart would be slow.
const MESSAGES_ENOUGH: usize = 4000;
const BYTES_ENOUGH: usize = 600 << 10;

/// What a client is doing besides.
pub struct Situation<'a> {
    pub state: &'a State,
    pub serial: Serial,
    pub in_flight: usize,
    pub publishes_in_flight: u64,
    pub is_pulling: [bool; SLOTS],
    /// The consumer is being created, changed or deleted.
    pub is_changing: [bool; SLOTS],
    /// A stream that fails does not show the deliveries that it had logged.
    pub may_pull: bool,
    /// A message that any read may find damaged. Until that is settled, nothing may depend on whether it is there.
    pub damaged_seq: Option<u64>,
}

pub struct Workload {
    rng: Rng,
    pub ids: Vec<Serial>,
    /// Most of its streams are compressed, and updates turn that on and off.
    pub compresses: bool,
    /// Of a publish, a get, a removal, a purge, an update, a change of consumers, a pull, an ack and a look.
    weights: [u32; 9],
    large_percent: u8,
    id_percent: u8,
    /// Small publishes to come in a row.
    burst: usize,
}

impl Workload {
    pub fn new(seed: u64) -> Self {
        let rng = Rng::with_seed(seed);
        Self { rng, ids: Vec::new(), compresses: false, weights: [1; 9], large_percent: 0, id_percent: 0, burst: 0 }
    }

    /// Each life has a mix of its own, with some kinds left out, so that the others get deep.
    pub fn begin_life(&mut self, requests: usize) {
        let rng = &mut self.rng;
        self.weights = [40, 8, 8, 2, 2, 4, 12, 24, 2].map(|weight| weight * [0, 1, 1, 3][rng.usize(..4)]);
        self.weights[0] += 10;
        self.large_percent = [0, 0, 10, 50][rng.usize(..4)];
        self.id_percent = [0, 30, 90][rng.usize(..3)];
        self.burst = if requests > 1000 { rng.usize(requests / 2..requests) } else { 0 };
    }

    fn chance(&mut self, percent: u8) -> bool {
        self.rng.u8(..100) < percent
    }

    /// `None` if it has to wait for an answer first.
    pub fn next(&mut self, at: &Situation<'_>) -> Option<Op> {
        let Some(config) = at.state.config else { return Some(Op::Create(self.config(at.serial))) };
        if let Some(seq) = at.damaged_seq {
            return match self.rng.u8(..8) {
                0 => Some(Op::Remove { seq, erases: self.rng.bool() }),
                1 => Some(Op::Get { lookup: Lookup::Seq(seq), is_direct: config.allows_direct }),
                2 => Some(self.info_or_list()),
                3..5 => Some(self.get(at, config)),
                _ => self.pull(at),
            };
        }
        if self.burst > 0 {
            self.burst -= 1;
            return Some(self.publish(at));
        }
        if at.in_flight == 0 && (at.state.messages.len() > MESSAGES_ENOUGH || at.state.bytes > BYTES_ENOUGH) {
            return Some(self.purge(at));
        }
        (0..8).find_map(|_| self.any(at, config))
    }

    fn any(&mut self, at: &Situation<'_>, config: Config) -> Option<Op> {
        let mut roll = self.rng.u32(..self.weights.iter().sum::<u32>());
        match self.weights.iter().position(|&weight| roll.checked_sub(weight).map(|left| roll = left).is_none())? {
            0 => Some(self.publish(at)),
            1 => Some(self.get(at, config)),
            2 => Some(Op::Remove { seq: self.seq(at), erases: self.chance(40) }),
            3 => Some(self.purge(at)),
            4 if self.chance(15) => Some(Op::Delete),
            4 => self.update(at, config),
            5 => self.change_consumer(at, config),
            6 => self.pull(at),
            7 => self.ack(at),
            _ => Some(self.info_or_list()),
        }
    }

    fn config(&mut self, version: Serial) -> Config {
        let is_in_memory = self.chance(8);
        let config = Config {
            version,
            is_in_memory,
            is_async: !is_in_memory && self.rng.u8(..10) == 0,
            allows_direct: self.rng.bool(),
            compresses: false,
            retention: [Retention::Limits, Retention::Limits, Retention::Interest, Retention::WorkQueue]
                [self.rng.usize(..4)],
            discards_new: false,
            max_msgs: None,
            max_bytes: None,
            max_per_subject: None,
            max_age: None,
            id_window: self.rng.u32(..3),
        };
        self.with_limits(config)
    }

    fn with_limits(&mut self, config: Config) -> Config {
        let scale = [3, 30, 30, 1500][self.rng.usize(..4)];
        Config {
            compresses: self.compresses && self.chance(75),
            discards_new: self.chance(20),
            max_msgs: self.chance(30).then(|| self.rng.usize(1..=scale)),
            max_bytes: self.chance(25).then(|| self.rng.usize(1..=scale.min(100)) * 3000),
            max_per_subject: self.chance(35).then(|| self.rng.usize(1..=scale.div_ceil(10))),
            max_age: self.chance(25).then(|| config.id_window + self.rng.u32(..2)),
            ..config
        }
    }

    fn update(&mut self, at: &Situation<'_>, old: Config) -> Option<Op> {
        let config = Config { version: at.serial, ..old };
        let skips = at.state.consumers.iter().flatten().any(|it| it.config.start == Start::LastPerSubject);
        let is_alone = at.in_flight == 0 && at.is_pulling == [false; SLOTS];
        Some(Op::Update(match old.retention {
            Retention::Limits if is_alone && !skips && self.rng.bool() => {
                Config { retention: Retention::Interest, ..config }
            }
            Retention::Interest if self.chance(30) => Config { retention: Retention::Limits, ..config },
            _ => self.with_limits(config),
        }))
    }

    fn publish(&mut self, at: &Situation<'_>) -> Op {
        // In a burst the last subject is rare enough to count as sparse.
        let is_usual = self.burst > 0 && self.rng.u16(..500) != 0;
        let subject =
            if self.burst > 0 && !is_usual { SUBJECTS - 1 } else { self.rng.u8(..SUBJECTS - u8::from(is_usual)) };
        let id = self.chance(self.id_percent).then(|| self.id(at.serial));
        let guard = match self.rng.u8(..40) {
            0 => Some(Guard::Seq(at.state.last_seq + at.publishes_in_flight)),
            1 => Some(Guard::SubjectSeq(at.state.matching(Filter::Subject(subject), 0).next_back().unwrap_or(0))),
            2 => at.state.last_id.filter(|id| self.ids.contains(id)).map(Guard::Id),
            _ => None,
        };
        let len_max = match self.burst == 0 && self.chance(self.large_percent) {
            true if self.chance(3) => 100_000,
            true => 16_000,
            false if self.burst == 0 && self.chance(25) => 1500,
            false => 60,
        };
        let (headers, payload_len) = (wire::headers(id, guard), self.rng.usize(TAG_BYTES..len_max));
        Op::Publish(Rc::new(Publish { serial: at.serial, subject, id, guard, headers, payload_len }))
    }

    fn id(&mut self, fresh: Serial) -> Serial {
        if !self.ids.is_empty() && self.chance(30) {
            return self.ids[self.rng.usize(..self.ids.len())];
        }
        if self.ids.len() == IDS_KEPT {
            self.ids.swap_remove(self.rng.usize(..IDS_KEPT));
        }
        self.ids.push(fresh);
        fresh
    }

    /// Usually that of a message.
    fn seq(&mut self, at: &Situation<'_>) -> u64 {
        let first = at.state.messages.keys().next().copied().unwrap_or(1);
        let near = self.rng.u64(first..=at.state.last_seq + at.publishes_in_flight + 1);
        at.state.matching(Filter::All, near).next().filter(|_| self.chance(90)).unwrap_or(near)
    }

    fn filter(&mut self) -> Filter {
        match self.rng.u8(..6) {
            0 | 1 => Filter::All,
            2 => Filter::Group(self.rng.u8(..GROUPS)),
            3 => Filter::Item(self.rng.u8(..ITEMS)),
            4 => Filter::Subject(self.rng.u8(..SUBJECTS)),
            _ => Filter::Subject(SUBJECTS - 1),
        }
    }

    fn get(&mut self, at: &Situation<'_>, config: Config) -> Op {
        let lookup = match self.rng.u8(..4) {
            0 => Lookup::Last(self.filter()),
            1 => Lookup::Next(self.seq(at), self.filter()),
            _ => Lookup::Seq(self.seq(at)),
        };
        Op::Get { lookup, is_direct: config.allows_direct && self.chance(80) }
    }

    fn info_or_list(&mut self) -> Op {
        if self.rng.bool() { Op::Info } else { Op::Consumers }
    }

    fn purge(&mut self, at: &Situation<'_>) -> Op {
        let extent = match self.rng.u8(..3) {
            0 => Extent::All,
            1 => Extent::Before(self.seq(at).max(2)),
            _ => Extent::Keep(self.rng.usize(1..6)),
        };
        Op::Purge { filter: self.filter(), extent }
    }

    fn change_consumer(&mut self, at: &Situation<'_>, stream: Config) -> Option<Op> {
        let slot = Some(self.rng.usize(..SLOTS)).filter(|&slot| !at.is_changing[slot])?;
        let max_pending = self.chance(25).then(|| self.rng.usize(1..10));
        if let Some(consumer) = &at.state.consumers[slot] {
            let is_quiet = at.is_pulling == [false; SLOTS];
            return match self.rng.u8(..3) {
                0 => (is_quiet || stream.retention != Retention::Interest).then_some(Op::DeleteConsumer(slot)),
                1 if consumer.config.acks != Acks::None && !at.is_pulling[slot] => {
                    Some(Op::PutConsumer(slot, ConsumerConfig { version: at.serial, max_pending, ..consumer.config }))
                }
                _ => None,
            };
        }
        let (group, mut filter) = (slot as u8, self.filter());
        if self.chance(15) {
            filter = Filter::GroupAndSubject(group, (group + 1) % GROUPS * ITEMS + self.rng.u8(..ITEMS));
        }
        let (filter, acks, start) = if stream.retention == Retention::WorkQueue {
            let one = Filter::Subject(group * ITEMS + ITEMS - 1);
            (if self.chance(80) { Filter::Group(group) } else { one }, Acks::Explicit, Start::All)
        } else {
            let start = match self.rng.u8(..8) {
                0 => Start::New,
                1 => Start::Last,
                2 => Start::At(self.seq(at).min(at.state.last_seq + 1)),
                3 | 4 if stream.retention == Retention::Limits => Start::LastPerSubject,
                _ => Start::All,
            };
            (filter, [Acks::None, Acks::All, Acks::Explicit, Acks::Explicit][self.rng.usize(..4)], start)
        };
        let max_pending = max_pending.filter(|_| acks != Acks::None);
        Some(Op::PutConsumer(slot, ConsumerConfig { version: at.serial, filter, acks, start, max_pending }))
    }

    fn steady_consumer(&mut self, at: &Situation<'_>) -> Option<usize> {
        let start = self.rng.usize(..SLOTS);
        (start..start + SLOTS).map(|it| it % SLOTS).find(|&it| at.state.consumers[it].is_some() && !at.is_changing[it])
    }

    fn pull(&mut self, at: &Situation<'_>) -> Option<Op> {
        let slot = self.steady_consumer(at).filter(|&slot| at.may_pull && !at.is_pulling[slot])?;
        let waits = at.state.consumer(slot).config.max_pending.is_some() || self.chance(30);
        let batch_max = if self.chance(10) { 300 } else { 8 };
        Some(Op::Pull { slot, batch: self.rng.usize(1..batch_max), wait_ms: waits.then(|| self.rng.u64(1..400)) })
    }

    fn ack(&mut self, at: &Situation<'_>) -> Option<Op> {
        let slot = self.steady_consumer(at)?;
        let consumer = at.state.consumer(slot);
        let seq = *self.rng.choice(consumer.pending.keys())?;
        let kind = [AckKind::Nak, AckKind::Term, AckKind::Ack, AckKind::Ack, AckKind::Ack][self.rng.usize(..5)];
        // Where a plain ack, or one of many messages, falls among deliveries does not show.
        let is_quiet = at.is_pulling == [false; SLOTS];
        let is_confirmed = kind == AckKind::Nak || !is_quiet || self.rng.bool();
        (is_quiet || consumer.config.acks != Acks::All).then_some(Op::Ack { slot, seq, kind, is_confirmed })
    }
}
