//! The rules of one stream: what it must answer, and what each request does. It shares no code with the broker.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use super::ops::{AckKind, Answer, ConsumerView, Delivery, Extent, Lookup, Message, Op, StreamView, code};
use super::state::{
    Acks, Change, Consumer, ConsumerConfig, Epoch, Filter, Guard, Progress, Publish, Retention, Start, State,
};

#[derive(Default)]
pub struct Model {
    pub state: State,
    /// The state at the last restart, and each change since with the time by which the broker had made it.
    pub base: State,
    pub journal: Vec<(Duration, Change)>,
    pub now: Duration,
    pub epoch: Epoch,
}

impl State {
    pub fn view(&self) -> Option<StreamView> {
        let Self { last_seq, bytes, per_subject, .. } = *self;
        let seqs = self.messages.keys().copied().collect();
        Some(StreamView { version: self.config?.version, last_seq, bytes, per_subject, seqs })
    }

    pub fn consumer_view(&self, slot: usize) -> Option<ConsumerView> {
        let consumer = self.consumers[slot].as_ref()?;
        Some(ConsumerView {
            version: consumer.config.version,
            delivered_seq: consumer.delivered_seq,
            deliveries: consumer.deliveries,
            num_ack_pending: consumer.pending.len(),
            num_redelivered: consumer.num_redelivered(),
            num_pending: self.undelivered(slot).count(),
        })
    }

    fn message(&self, seq: u64) -> Option<Message> {
        let Publish { serial, subject, ref headers, payload_len, .. } = *self.messages.get(&seq)?.0;
        Some(Message { seq, serial, subject, headers: headers.clone(), payload_len })
    }

    fn purged(&self, filter: Filter, extent: Extent) -> Vec<u64> {
        let mut seqs: Vec<_> = self.matching(filter, 0).collect();
        match extent {
            Extent::All => {}
            Extent::Before(end) => seqs.retain(|&seq| seq < end),
            Extent::Keep(count) => seqs.truncate(seqs.len().saturating_sub(count)),
        }
        seqs
    }

    fn first_seq(&self) -> u64 {
        self.messages.keys().next().copied().unwrap_or(self.last_seq + 1)
    }

    fn wants(&self, subject: u8) -> bool {
        self.config.is_some_and(|it| it.retention != Retention::Interest) || self.is_needed(u64::MAX, subject)
    }

    fn has_room_for(&self, publish: &Publish) -> bool {
        let Some(config) = self.config.filter(|it| it.discards_new && self.wants(publish.subject)) else { return true };
        let replaces = config.max_per_subject.is_some_and(|max| self.per_subject[usize::from(publish.subject)] >= max);
        let replaced = self.matching(Filter::Subject(publish.subject), 0).next().filter(|_| replaces);
        let freed = replaced.map_or(0, |seq| self.size_of(&self.messages[&seq].0));
        (replaces || config.max_msgs.is_none_or(|max| self.messages.len() < max))
            && config.max_bytes.is_none_or(|max| self.bytes + self.size_of(publish) - freed <= max.max(self.bytes))
    }

    fn new_consumer(&self, config: ConsumerConfig) -> Consumer {
        let latest_until = if config.start == Start::LastPerSubject { self.last_seq } else { 0 };
        let latest = self.latest(config.filter, latest_until);
        let start = self.first_seq().max(match config.start {
            Start::All => 0,
            Start::New => self.last_seq + 1,
            Start::Last => self.matching(config.filter, 0).next_back().unwrap_or(self.last_seq + 1),
            Start::At(seq) => seq,
            Start::LastPerSubject => latest.first().copied().unwrap_or(0),
        });
        let (pending, exhausted) = Default::default();
        Consumer { config, delivered_seq: start - 1, deliveries: 0, pending, exhausted, latest_until, latest }
    }

    /// The error for an update that changes a fixed setting.
    fn refusal_of_update(&self, op: &Op) -> Option<u64> {
        match op {
            Op::Update(new) => (new.is_in_memory != self.config?.is_in_memory).then_some(code::INVALID_CONFIG),
            Op::PutConsumer(slot, new) => {
                (new.acks != self.consumers[*slot].as_ref()?.config.acks).then_some(code::CONSUMER_REFUSED)
            }
            _ => None,
        }
    }
}

impl Model {
    /// The answer to a request, if the disk gives no trouble.
    pub fn expect(&self, op: &Op) -> Answer {
        let state = &self.state;
        if let Some(code) = state.refusal_of_update(op) {
            return Answer::Refused(code);
        }
        match *op {
            Op::Create(_) => Answer::Done,
            _ if state.config.is_none() => Answer::Refused(code::NO_STREAM),
            Op::Info => state.view().map_or(Answer::Done, Answer::Stream),
            Op::Publish(ref publish) => self.expect_of_publish(publish),
            Op::Get { lookup, .. } => {
                let seq = match lookup {
                    Lookup::Seq(seq) => Some(seq),
                    Lookup::Last(filter) => state.matching(filter, 0).next_back(),
                    Lookup::Next(from, filter) => state.matching(filter, from).next(),
                };
                seq.and_then(|seq| state.message(seq)).map_or(Answer::Refused(code::NO_MESSAGE), Answer::Message)
            }
            Op::Remove { seq, .. } if !state.messages.contains_key(&seq) => Answer::Refused(code::NO_SEQUENCE),
            Op::Purge { filter, extent } => Answer::Purged(state.purged(filter, extent).len()),
            Op::PutConsumer(slot, _) => {
                let mut after = Self { state: state.clone(), epoch: self.epoch, ..Self::default() };
                after.carry_out(op);
                after.state.consumer_view(slot).map_or(Answer::Done, Answer::Consumer)
            }
            Op::Consumers | Op::Subscribe(_) | Op::Unsubscribe(_) => {
                Answer::Consumers(std::array::from_fn(|slot| state.consumer_view(slot)))
            }
            Op::Update(_)
            | Op::Delete
            | Op::Remove { .. }
            | Op::DeleteConsumer(_)
            | Op::Pull { .. }
            | Op::Ack { .. } => Answer::Done,
        }
    }

    fn expect_of_publish(&self, publish: &Publish) -> Answer {
        let (state, window) = (&self.state, self.state.config.map_or(0, |config| config.id_window));
        let last_of_subject = || state.matching(Filter::Subject(publish.subject), 0).next_back().unwrap_or(0);
        let original = publish.id.and_then(|id| state.ids.get(&id)).filter(|(_, epoch)| self.epoch - epoch <= window);
        match (publish.guard, original) {
            (Some(Guard::Seq(seq)), _) if seq != state.last_seq => Answer::Refused(code::WRONG_LAST_SEQ),
            (Some(Guard::SubjectSeq(seq)), _) if seq != last_of_subject() => Answer::Refused(code::WRONG_LAST_SEQ),
            (_, Some(&(seq, _))) => Answer::Duplicate(seq),
            (Some(Guard::Id(id)), _) if Some(id) != state.last_id => Answer::Refused(code::WRONG_LAST_ID),
            _ if !state.has_room_for(publish) => Answer::Refused(code::NOT_STORED),
            _ => Answer::Stored(state.last_seq + 1),
        }
    }

    fn change_for_put(&self, slot: usize, config: ConsumerConfig) -> Change {
        match self.state.consumers[slot] {
            Some(_) => Change::ConsumerUpdated(slot, config),
            None => Change::ConsumerCreated(slot, Box::new(self.state.new_consumer(config))),
        }
    }

    /// Does what the answer to a request confirms. [`Model::enforce_limits`] must follow.
    pub fn carry_out(&mut self, op: &Op) {
        if self.state.refusal_of_update(op).is_some() {
            return;
        }
        match *op {
            Op::Create(config) | Op::Update(config) => self.change(Change::Configured(config)),
            Op::Delete => self.change(Change::Deleted),
            Op::Publish(ref publish) if matches!(self.expect_of_publish(publish), Answer::Stored(_)) => {
                self.change(Change::Published(Rc::clone(publish), self.epoch, self.state.wants(publish.subject)));
            }
            Op::Remove { seq, .. } if self.state.messages.contains_key(&seq) => self.change(Change::Removed(seq)),
            Op::Purge { filter, extent } => {
                self.state.purged(filter, extent).into_iter().for_each(|seq| self.change(Change::Removed(seq)));
                if let (Filter::All, Extent::Before(end)) = (filter, extent)
                    && end > self.state.last_seq + 1
                {
                    self.change(Change::Advanced(end - 1));
                }
                let before_first = self.state.first_seq() - 1;
                for slot in 0..self.state.consumers.len() {
                    if self.state.consumers[slot].as_ref().is_some_and(|it| it.delivered_seq < before_first) {
                        self.change(Change::Progressed(slot, Progress::SkippedTo(before_first)));
                    }
                }
            }
            Op::PutConsumer(slot, config) => {
                self.change(self.change_for_put(slot, config));
                self.enforce_max_deliver();
            }
            Op::DeleteConsumer(slot) => self.change(Change::ConsumerDeleted(slot)),
            Op::Ack { slot, seq, kind: AckKind::Nak, .. } => {
                self.change(Change::Progressed(slot, Progress::Naked(seq)));
                self.enforce_max_deliver();
            }
            Op::Ack { slot, seq, .. } => {
                let consumer = self.state.consumer(slot);
                let from = if consumer.config.acks == Acks::All { 0 } else { seq };
                let acked: BTreeSet<_> = consumer.unacked().filter(|it| (from..=seq).contains(it)).collect();
                for seq in acked {
                    self.change(Change::Progressed(slot, Progress::Settled(seq)));
                    self.release(seq);
                }
            }
            Op::Publish(_) | Op::Remove { .. } | Op::Info | Op::Get { .. } => {}
            Op::Consumers | Op::Subscribe(_) | Op::Unsubscribe(_) | Op::Pull { .. } => {}
        }
    }

    pub fn enforce_limits(&mut self) {
        while let Some(seq) = self.state.over_limit(self.epoch) {
            self.change(Change::Evicted(seq));
        }
    }

    /// Gives up the messages whose last delivery was refused, or has timed out in an earlier epoch.
    pub fn enforce_max_deliver(&mut self) {
        for slot in 0..self.state.consumers.len() {
            let spent = self.state.consumers[slot].as_ref().map(|consumer| consumer.out_of_deliveries(self.epoch));
            spent.into_iter().flatten().for_each(|seq| self.change(Change::Progressed(slot, Progress::Exhausted(seq))));
        }
    }

    /// Removes from an interest stream what no consumer needs.
    pub fn sweep(&mut self) {
        self.state.unneeded().into_iter().for_each(|seq| self.change(Change::Removed(seq)));
    }

    /// What a consumer may deliver now, if it is to be this message.
    pub fn expect_delivery(&self, slot: usize, seq: u64) -> Option<Delivery> {
        let (consumer, mut undelivered) = (self.state.consumer(slot), self.state.undelivered(slot));
        let deliveries = match consumer.pending.get(&seq) {
            Some(it) if (it.is_due(self.epoch) || it.may_be_naked) && consumer.has_deliveries_left(it) => {
                it.deliveries + 1
            }
            None if !self.is_at_pending_limit(slot) && undelivered.next() == Some(seq) => 1,
            _ => return None,
        };
        let (consumer_seq, num_pending) = (consumer.deliveries + 1, undelivered.count());
        Some(Delivery { message: self.state.message(seq)?, deliveries, consumer_seq, num_pending })
    }

    fn is_at_pending_limit(&self, slot: usize) -> bool {
        let consumer = self.state.consumer(slot);
        consumer.config.max_pending.is_some_and(|max| consumer.pending.len() >= max)
    }

    /// A message that a consumer must deliver if it has a reader.
    pub fn owed(&self, slot: usize) -> Option<u64> {
        let due = self.state.consumer(slot).pending.iter().find(|(_, it)| it.is_due(self.epoch));
        let new = || self.state.undelivered(slot).next().filter(|_| !self.is_at_pending_limit(slot));
        due.map(|(&seq, _)| seq).or_else(new)
    }

    pub fn deliver(&mut self, slot: usize, seq: u64) {
        self.change(Change::Progressed(slot, Progress::Delivered(seq, self.epoch)));
        if self.state.consumer(slot).config.acks == Acks::None {
            self.release(seq);
        }
    }

    fn release(&mut self, seq: u64) {
        let goes = match self.state.config.map(|config| config.retention) {
            Some(Retention::WorkQueue) => true,
            Some(Retention::Interest) => !self.state.is_needed(seq, self.state.messages[&seq].0.subject),
            Some(Retention::Limits) | None => false,
        };
        if goes {
            self.change(Change::Removed(seq));
        }
    }

    pub fn change(&mut self, change: Change) {
        self.state.apply(&change);
        self.journal.push((self.now, change));
    }
}
