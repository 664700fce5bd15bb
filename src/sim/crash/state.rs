//! All that clients can see of one stream, and the smallest steps by which it changes.
//!
//! Time is counted in epochs. Every age, window and wait is some epochs and a half, and clients act only early in an
//! epoch, so nothing depends on the exact moment at which the broker carried out a command.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

/// Subjects are numbered. Each is one of the items of one group.
pub const GROUPS: u8 = 3;
pub const ITEMS: u8 = 4;
pub const SUBJECTS: u8 = GROUPS * ITEMS;
/// A stream's consumers are numbered too.
pub const SLOTS: usize = GROUPS as usize;
pub const SUBJECT_BYTES: usize = "S0.a.0".len();

/// Names a request, and what the request made. It is never used twice in a run.
pub type Serial = u64;
pub type Epoch = u32;

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Filter {
    All,
    Group(u8),
    Item(u8),
    Subject(u8),
    /// Two patterns that do not overlap.
    GroupAndSubject(u8, u8),
}

impl Filter {
    pub fn matches(self, subject: u8) -> bool {
        match self {
            Self::All => true,
            Self::Group(group) => subject / ITEMS == group,
            Self::Item(item) => subject % ITEMS == item,
            Self::Subject(only) => subject == only,
            Self::GroupAndSubject(group, other) => subject / ITEMS == group || subject == other,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Retention {
    Limits,
    Interest,
    WorkQueue,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Config {
    pub version: Serial,
    pub is_in_memory: bool,
    pub is_async: bool,
    pub allows_direct: bool,
    pub compresses: bool,
    pub retention: Retention,
    pub discards_new: bool,
    pub max_msgs: Option<usize>,
    pub max_bytes: Option<usize>,
    pub max_per_subject: Option<usize>,
    pub max_age: Option<Epoch>,
    pub id_window: Epoch,
}

/// What a publish expects of the last message.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Guard {
    Seq(u64),
    SubjectSeq(u64),
    Id(Serial),
}

/// Its payload follows from its serial and length.
#[derive(Debug)]
pub struct Publish {
    pub serial: Serial,
    pub subject: u8,
    pub id: Option<Serial>,
    pub guard: Option<Guard>,
    pub headers: String,
    pub payload_len: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Acks {
    None,
    All,
    Explicit,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Start {
    All,
    New,
    Last,
    At(u64),
    LastPerSubject,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct ConsumerConfig {
    pub version: Serial,
    pub filter: Filter,
    pub acks: Acks,
    pub start: Start,
    pub is_push: bool,
    pub max_pending: Option<usize>,
    pub max_deliver: Option<u64>,
}

#[derive(Debug, Clone, Copy)]
pub struct Pending {
    pub deliveries: u64,
    pub epoch: Epoch,
    pub is_naked: bool,
    /// A restart has come since its delivery, and a NAK that nobody confirmed may have survived.
    pub may_be_naked: bool,
}

impl Pending {
    /// Whether it is certain to be waiting for redelivery.
    pub fn is_due(&self, now: Epoch) -> bool {
        self.is_naked || self.epoch < now
    }
}

#[derive(Debug, Clone)]
pub struct Consumer {
    pub config: ConsumerConfig,
    pub delivered_seq: u64,
    pub deliveries: u64,
    pub pending: BTreeMap<u64, Pending>,
    /// Messages that ran out of deliveries. They are not pending, but a stream keeps them until they are acknowledged.
    pub exhausted: BTreeSet<u64>,
    /// Up to here it wants only the `latest`.
    pub latest_until: u64,
    pub latest: BTreeSet<u64>,
}

#[derive(Debug, Clone)]
pub enum Change {
    Configured(Config),
    Deleted,
    /// It takes the next sequence, and is kept if the flag says so.
    Published(Rc<Publish>, Epoch, bool),
    /// Sequences up to this one are used up.
    Advanced(u64),
    Removed(u64),
    /// Removed for a limit.
    Evicted(u64),
    ConsumerCreated(usize, Box<Consumer>),
    ConsumerUpdated(usize, ConsumerConfig),
    ConsumerDeleted(usize),
    Progressed(usize, Progress),
}

#[derive(Debug, Clone, Copy)]
pub enum Progress {
    Delivered(u64, Epoch),
    Settled(u64),
    Naked(u64),
    Exhausted(u64),
    SkippedTo(u64),
}

#[derive(Clone, Default)]
pub struct State {
    /// `None` if there is no such stream.
    pub config: Option<Config>,
    pub messages: BTreeMap<u64, (Rc<Publish>, Epoch)>,
    pub bytes: usize,
    pub per_subject: [usize; SUBJECTS as usize],
    pub last_seq: u64,
    pub last_id: Option<Serial>,
    pub ids: BTreeMap<Serial, (u64, Epoch)>,
    pub consumers: [Option<Consumer>; SLOTS],
}

impl State {
    pub fn apply(&mut self, change: &Change) {
        match change {
            Change::Configured(config) => self.config = Some(*config),
            Change::Deleted => *self = Self::default(),
            Change::Published(publish, epoch, is_kept) => {
                (self.last_seq, self.last_id) = (self.last_seq + 1, publish.id);
                self.ids.extend(publish.id.map(|id| (id, (self.last_seq, *epoch))));
                if *is_kept {
                    self.bytes += self.size_of(publish);
                    self.per_subject[usize::from(publish.subject)] += 1;
                    self.messages.insert(self.last_seq, (Rc::clone(publish), *epoch));
                }
            }
            Change::Advanced(seq) => (self.last_seq, self.last_id) = (*seq, None),
            Change::Removed(seq) | Change::Evicted(seq) => {
                let (publish, _) = self.messages.remove(seq).expect("the model removes only what it has");
                self.bytes -= self.size_of(&publish);
                self.per_subject[usize::from(publish.subject)] -= 1;
                self.consumers.iter_mut().flatten().for_each(|consumer| consumer.advance(Progress::Settled(*seq)));
            }
            Change::ConsumerCreated(slot, consumer) => self.consumers[*slot] = Some((**consumer).clone()),
            Change::ConsumerUpdated(slot, config) => {
                let Some(mut consumer) = self.consumers[*slot].take() else { return };
                if consumer.config.filter != config.filter {
                    consumer.latest = self.latest(config.filter, consumer.latest_until);
                }
                consumer.config = *config;
                self.consumers[*slot] = Some(consumer);
            }
            Change::ConsumerDeleted(slot) => self.consumers[*slot] = None,
            Change::Progressed(slot, step) => self.consumers[*slot].iter_mut().for_each(|it| it.advance(*step)),
        }
    }

    pub fn consumer(&self, slot: usize) -> &Consumer {
        self.consumers[slot].as_ref().expect("the workload names only consumers that exist")
    }

    /// What a message counts for in limits.
    pub fn size_of(&self, publish: &Publish) -> usize {
        let is_in_memory = self.config.is_some_and(|config| config.is_in_memory);
        let overhead = if is_in_memory { 16 } else { 30 + 4 * usize::from(!publish.headers.is_empty()) };
        overhead + SUBJECT_BYTES + publish.headers.len() + publish.payload_len
    }

    pub fn matching(&self, filter: Filter, from: u64) -> impl DoubleEndedIterator<Item = u64> {
        self.messages.range(from..).filter(move |(_, (it, _))| filter.matches(it.subject)).map(|(&seq, _)| seq)
    }

    /// What a consumer has yet to deliver for the first time.
    pub fn undelivered(&self, slot: usize) -> impl Iterator<Item = u64> {
        let consumer = self.consumer(slot);
        let matching = self.matching(consumer.config.filter, consumer.delivered_seq + 1);
        matching.filter(|seq| *seq > consumer.latest_until || consumer.latest.contains(seq))
    }

    /// The last message of each subject, among those up to `until`.
    pub fn latest(&self, filter: Filter, until: u64) -> BTreeSet<u64> {
        let last_of = |subject| self.messages.range(..=until).rfind(|(_, (it, _))| it.subject == subject);
        (0..SUBJECTS).filter(|&it| filter.matches(it)).filter_map(last_of).map(|(&seq, _)| seq).collect()
    }

    pub fn is_needed(&self, seq: u64, subject: u8) -> bool {
        let mut readers = self.consumers.iter().flatten().filter(|it| it.config.filter.matches(subject));
        readers.any(|consumer| seq > consumer.delivered_seq || consumer.is_unacked(seq))
    }

    /// The next message that a limit takes.
    pub fn over_limit(&self, now: Epoch) -> Option<u64> {
        let (config, exceeds) = (self.config?, |value, max: Option<usize>| max.is_some_and(|max| value > max));
        if let Some(subject) = self.per_subject.iter().position(|&count| exceeds(count, config.max_per_subject)) {
            return self.matching(Filter::Subject(subject as u8), 0).next();
        }
        let (&first, (_, epoch)) = self.messages.first_key_value()?;
        let is_old = config.max_age.is_some_and(|age| now - epoch > age);
        let is_too_large = exceeds(self.messages.len(), config.max_msgs) || exceeds(self.bytes, config.max_bytes);
        (is_old || is_too_large && !config.discards_new).then_some(first)
    }

    /// What an interest stream has no reason to keep.
    pub fn unneeded(&self) -> Vec<u64> {
        if self.config.is_none_or(|config| config.retention != Retention::Interest) {
            return Vec::new();
        }
        self.messages.iter().filter(|(seq, (it, _))| !self.is_needed(**seq, it.subject)).map(|(&seq, _)| seq).collect()
    }

    pub fn seq_of(&self, serial: Serial) -> Option<u64> {
        self.messages.iter().find(|(_, (publish, _))| publish.serial == serial).map(|(&seq, _)| seq)
    }
}

impl Consumer {
    pub fn is_unacked(&self, seq: u64) -> bool {
        self.pending.contains_key(&seq) || self.exhausted.contains(&seq)
    }

    /// The messages that were delivered and not acknowledged, the pending ones first.
    pub fn unacked(&self) -> impl Iterator<Item = u64> {
        self.pending.keys().chain(&self.exhausted).copied()
    }

    pub fn has_deliveries_left(&self, pending: &Pending) -> bool {
        self.config.max_deliver.is_none_or(|max| pending.deliveries < max)
    }

    /// The pending messages that would be delivered again, but for `max_deliver`.
    pub fn out_of_deliveries(&self, now: Epoch) -> Vec<u64> {
        if self.config.max_deliver.is_none() {
            return Vec::new();
        }
        let spent = self.pending.iter().filter(|(_, it)| it.is_due(now) && !self.has_deliveries_left(it));
        spent.map(|(&seq, _)| seq).collect()
    }

    /// As nats-server counts them, which is with those out of deliveries unless they had only one.
    pub fn num_redelivered(&self) -> usize {
        let exhausted = if self.config.max_deliver == Some(1) { 0 } else { self.exhausted.len() };
        self.pending.values().filter(|pending| pending.deliveries > 1).count() + exhausted
    }

    pub fn advance(&mut self, step: Progress) {
        match step {
            Progress::Delivered(seq, epoch) => {
                (self.delivered_seq, self.deliveries) = (self.delivered_seq.max(seq), self.deliveries + 1);
                if self.config.acks != Acks::None {
                    let deliveries = self.pending.get(&seq).map_or(1, |earlier| earlier.deliveries + 1);
                    self.pending.insert(seq, Pending { deliveries, epoch, is_naked: false, may_be_naked: false });
                }
            }
            Progress::Settled(seq) => {
                self.pending.remove(&seq);
                self.exhausted.remove(&seq);
            }
            Progress::Exhausted(seq) => self.exhausted.extend(self.pending.remove(&seq).map(|_| seq)),
            Progress::Naked(seq) => self.pending.get_mut(&seq).into_iter().for_each(|it| it.is_naked = true),
            Progress::SkippedTo(seq) => self.delivered_seq = seq,
        }
    }
}
