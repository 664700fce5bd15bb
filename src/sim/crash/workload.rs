//! Makes up requests. It leaves out only those whose outcome would depend on a race that no client can observe.

use std::rc::Rc;

use fastrand::Rng;

use super::ops::{AckKind, Extent, Lookup, Op};
use super::state::{
    Acks, Config, Consumer, ConsumerConfig, Filter, GROUPS, Guard, ITEMS, Pending, Publish, Retention, SLOTS, SUBJECTS,
    Serial, Start, State,
};
use super::wire::{self, TAG_BYTES};

/// Ids that may be used again.
const IDS_KEPT: usize = 24;
/// A stream with more is purged, or every restart would be slow.
const MESSAGES_ENOUGH: usize = 4000;
const BYTES_ENOUGH: usize = 600 << 10;

/// What a stream's clients are doing besides.
pub struct Situation<'a> {
    pub state: &'a State,
    pub serial: Serial,
    pub in_flight: usize,
    pub publishes_in_flight: u64,
    pub has_ack_in_flight: bool,
    pub is_pulling: [bool; SLOTS],
    /// A client subscribes to the subject that a push consumer in this slot delivers to.
    pub is_subscribed: [bool; SLOTS],
    /// The consumer is being created, changed or deleted, or its subscription is starting or ending.
    pub is_changing: [bool; SLOTS],
    /// A stream that fails does not show the deliveries that it had logged.
    pub may_read: bool,
    /// A message that any read may find damaged. Until that is settled, nothing may depend on whether it is there.
    pub damaged_seq: Option<u64>,
}

impl Situation<'_> {
    /// Whether this consumer may deliver at any moment.
    fn is_reading(&self, slot: usize) -> bool {
        self.is_pulling[slot] || self.is_subscribed[slot]
    }

    fn has_readers(&self) -> bool {
        (0..SLOTS).any(|slot| self.is_reading(slot))
    }
}

pub struct Workload {
    rng: Rng,
    pub ids: Vec<Serial>,
    /// Most of its streams are compressed, and updates turn that on and off.
    pub compresses: bool,
    /// Of a publish, a get, a removal, a purge, an update, a change of consumers, a read, an ack and a list.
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
        self.weights = [40, 8, 8, 2, 3, 8, 16, 28, 2].map(|weight| weight * [0, 1, 1, 3][rng.usize(..4)]);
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
                _ => self.read(at),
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
            4 if self.chance(10) => Some(Op::Delete),
            4 => self.update(at, config),
            5 => self.change_consumer(at, config),
            6 => self.read(at),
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
        let is_alone = at.in_flight == 0 && !at.has_readers();
        Some(Op::Update(match old.retention {
            Retention::Limits if is_alone && !skips && self.rng.bool() => {
                Config { retention: Retention::Interest, ..config }
            }
            Retention::Interest if self.chance(30) => Config { retention: Retention::Limits, ..config },
            _ => match self.rng.u8(..10) {
                0 => Config { allows_direct: !old.allows_direct, ..config },
                // Whether a longer window brings ids back would depend on when they were last looked at.
                1 => Config { id_window: old.id_window.saturating_sub(1), ..config },
                2 => Config { is_in_memory: !old.is_in_memory, ..config },
                _ => self.with_limits(config),
            },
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
        Some(match &at.state.consumers[slot] {
            None => Op::PutConsumer(slot, self.new_consumer(at, stream, slot)),
            Some(_) if self.chance(15) => Op::DeleteConsumer(slot),
            Some(consumer) => Op::PutConsumer(slot, self.updated_consumer(at, stream, slot, consumer)?),
        })
    }

    fn new_consumer(&mut self, at: &Situation<'_>, stream: Config, slot: usize) -> ConsumerConfig {
        let (acks, start) = if stream.retention == Retention::WorkQueue {
            (Acks::Explicit, Start::All)
        } else {
            let start = match self.rng.u8(..8) {
                0 => Start::New,
                1 => Start::Last,
                2 => Start::At(self.seq(at).min(at.state.last_seq + 1)),
                3 | 4 if stream.retention == Retention::Limits => Start::LastPerSubject,
                _ => Start::All,
            };
            ([Acks::None, Acks::All, Acks::Explicit, Acks::Explicit][self.rng.usize(..4)], start)
        };
        ConsumerConfig {
            version: at.serial,
            filter: self.consumer_filter(stream, slot),
            acks,
            start,
            is_push: self.chance(40),
            max_pending: self.max_pending().filter(|_| acks != Acks::None),
            max_deliver: self.max_deliver(stream).filter(|_| acks != Acks::None),
        }
    }

    fn updated_consumer(
        &mut self,
        at: &Situation<'_>,
        stream: Config,
        slot: usize,
        consumer: &Consumer,
    ) -> Option<ConsumerConfig> {
        let config = ConsumerConfig { version: at.serial, ..consumer.config };
        match self.rng.u8(..10) {
            0..5 => {
                // With unacknowledged messages to look through, a new filter may take effect well before its answer.
                let would_show = at.is_reading(slot) || stream.retention == Retention::Interest && at.has_readers();
                let filter = self.consumer_filter(stream, slot);
                (config.acks == Acks::None || !would_show).then_some(ConsumerConfig { filter, ..config })
            }
            _ if config.acks == Acks::None => None,
            // An open pull that does not wait would never end at the limit.
            5..7 => (!at.is_pulling[slot]).then(|| ConsumerConfig { max_pending: self.max_pending(), ..config }),
            7..9 => {
                let max_deliver = self.max_deliver(stream);
                let is_in_doubt = |it: &Pending| it.may_be_naked && max_deliver.is_some_and(|max| it.deliveries >= max);
                (!consumer.pending.values().any(is_in_doubt)).then_some(ConsumerConfig { max_deliver, ..config })
            }
            _ => {
                let acks = if config.acks == Acks::All { Acks::Explicit } else { Acks::All };
                Some(ConsumerConfig { acks, ..config })
            }
        }
    }

    /// The consumers of a work queue keep to a group each, since their filters may not overlap.
    fn consumer_filter(&mut self, stream: Config, slot: usize) -> Filter {
        let group = slot as u8;
        match stream.retention {
            Retention::WorkQueue if self.chance(70) => Filter::Group(group),
            Retention::WorkQueue => Filter::Subject(group * ITEMS + self.rng.u8(..ITEMS)),
            _ if self.chance(15) => Filter::GroupAndSubject(group, (group + 1) % GROUPS * ITEMS + self.rng.u8(..ITEMS)),
            _ => self.filter(),
        }
    }

    fn max_pending(&mut self) -> Option<usize> {
        self.chance(25).then(|| self.rng.usize(1..10))
    }

    /// With a limit of 1 the API does not count the messages that are out of deliveries, so after a crash only a work
    /// queue shows which of those were acknowledged.
    fn max_deliver(&mut self, stream: Config) -> Option<u64> {
        let lowest = if stream.retention == Retention::WorkQueue { 1 } else { 2 };
        self.chance(60).then(|| lowest + u64::from(self.chance(30)))
    }

    fn steady_consumer(&mut self, at: &Situation<'_>) -> Option<usize> {
        let start = self.rng.usize(..SLOTS);
        (start..start + SLOTS).map(|it| it % SLOTS).find(|&it| at.state.consumers[it].is_some() && !at.is_changing[it])
    }

    /// Pulls, or starts or ends the subscription of a push consumer.
    fn read(&mut self, at: &Situation<'_>) -> Option<Op> {
        let slot = self.steady_consumer(at).filter(|&slot| at.may_read && !at.is_pulling[slot])?;
        let config = at.state.consumer(slot).config;
        if at.is_subscribed[slot] {
            return (!config.is_push || self.chance(15)).then_some(Op::Unsubscribe(slot));
        }
        if config.is_push {
            // The stream may see a subscription before the acks that were sent ahead of it.
            return (!at.has_ack_in_flight).then_some(Op::Subscribe(slot));
        }
        let waits = config.max_pending.is_some() || self.chance(30);
        let batch_max = if self.chance(10) { 300 } else { 8 };
        Some(Op::Pull { slot, batch: self.rng.usize(1..batch_max), wait_ms: waits.then(|| self.rng.u64(1..400)) })
    }

    fn ack(&mut self, at: &Situation<'_>) -> Option<Op> {
        let slot = self.steady_consumer(at)?;
        let consumer = at.state.consumer(slot);
        let seq = self.rng.choice(consumer.unacked().collect::<Vec<_>>())?;
        let kind = match self.rng.u8(..10) {
            0..2 => AckKind::Nak,
            2..5 if consumer.config.max_deliver.is_some() => AckKind::Nak,
            8.. => AckKind::Term,
            _ => AckKind::Ack,
        };
        // Where a plain ack, or one of many messages, falls among deliveries does not show.
        let is_confirmed = kind == AckKind::Nak || at.has_readers() || self.rng.bool();
        let acks_many = consumer.config.acks == Acks::All && kind != AckKind::Nak;
        (!acks_many || !at.has_readers()).then_some(Op::Ack { slot, seq, kind, is_confirmed })
    }
}
