//! One consumer on a memory store and a virtual clock, with no stream around it.

mod acks;
mod dead_letters;
mod lifecycle;
mod pulls;
mod push;

use std::sync::Arc;

use serde_json::{Value, json};

use super::*;
use crate::base::ids::{AccountId, ClientId, ConnAddr, ShardId};
use crate::base::time::SECOND;
use crate::jetstream::address::Address;
use crate::jetstream::api::response::ConsumerInfo;
use crate::jetstream::api::{Ack, ConsumerDefaults, Retention, StreamConfig, StreamDefaults};
use crate::jetstream::context::{Command, Context};
use crate::jetstream::host::fake::{FakeHost, Sent};
use crate::jetstream::output::Outbox;
use crate::protocol::Message;
use crate::store::{CommitId, Content, Store};

/// Stands in for the consumer's stream. It records the removals that the consumer returns, and carries out none.
struct Fixture {
    host: Arc<FakeHost>,
    cx: Context,
    stream: StreamConfig,
    store: Store,
    deliver_subjects: DeliverSubjects,
    outbox: Outbox,
    table: ConsumerTable,
    id: ConsumerId,
    released: Vec<u64>,
    has_expired: bool,
}

/// Fills in the name `C` and explicit acks, unless `settings` has others.
fn checked_config(stream: &StreamConfig, settings: Value) -> ConsumerConfig {
    let mut config = json!({"durable_name": "C", "name": "C", "ack_policy": "explicit"});
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    let config: ConsumerConfig = serde_json::from_value(config).unwrap();
    config.checked(stream, &ConsumerDefaults::default(), false).unwrap()
}

fn summaries(sent: &[Sent]) -> Vec<&str> {
    sent.iter().map(Sent::summary).collect()
}

fn destinations(sent: &[Sent]) -> Vec<&str> {
    sent.iter().map(|it| &*it.destination).collect()
}

/// The numbers in a delivery's reply subject.
fn about(delivery: &Sent) -> AckSubject {
    AckSubject::parse(delivery.reply.strip_prefix("$JS.ACK.S.C.").unwrap().as_bytes()).unwrap()
}

impl Fixture {
    /// The stream `S` keeps messages for its consumers, and clients subscribe to `inbox.*`.
    fn new(settings: Value) -> Self {
        let host = FakeHost::new();
        host.state().clients.insert("inbox.*".into());
        let mut cx = Context::new(ShardId(0), Arc::<FakeHost>::clone(&host), 0);
        cx.now = SteadyTime::ZERO + 1000 * SECOND;
        let (name, subjects) = ("S".into(), vec!["s.>".into()]);
        let stream = StreamConfig { name, subjects, retention: Retention::Interest, ..StreamConfig::default() };
        let stream = stream.checked(&StreamDefaults::default(), false).unwrap();
        let mut table = ConsumerTable::default();
        let id = table.insert(Consumer::new("S", checked_config(&stream, settings), cx.time_of_day(), StreamSeq::NONE));
        let deliver_subjects = DeliverSubjects::new(Address::of_api(ShardId(0)));
        let (store, outbox, released) = (Store::in_memory(), Outbox::default(), Vec::new());
        Self { host, cx, stream, store, deliver_subjects, outbox, table, id, released, has_expired: false }
    }

    /// Has `count` messages on `s.a`, whose payloads are their sequences.
    fn with_messages(count: usize, settings: Value) -> Self {
        let mut fixture = Self::new(settings);
        (0..count).for_each(|_| fixture.store("s.a"));
        fixture
    }

    fn subscribe(&mut self, filter: &str) {
        self.host.state().clients.insert(filter.into());
    }

    fn lend(&mut self) -> (&mut ConsumerTable, ConsumerContext<'_>) {
        self.store.reset_budget();
        let view = StreamView {
            config: &self.stream,
            account: AccountId::GLOBAL,
            account_name: "$G",
            store: &self.store,
            deliver_subjects: &self.deliver_subjects,
        };
        (&mut self.table, ConsumerContext::new(view, &mut self.cx, &mut self.outbox))
    }

    fn drive<T>(&mut self, handle: impl FnOnce(&mut Consumer, &mut ConsumerContext<'_>) -> T) -> T {
        let id = self.id;
        let (table, mut cx) = self.lend();
        table.ensure_cursor(cx.store(), id).unwrap();
        table.drive(&mut cx, id, handle)
    }

    fn record(&mut self, removal: Option<Removal>) {
        match removal {
            Some(Removal::Release(found)) => self.released.push(found.entry.seq.0),
            Some(Removal::Damaged(_)) => panic!("memory is not damaged"),
            None => {}
        }
    }

    /// Stores a message whose payload is its sequence.
    fn store(&mut self, subject: &str) {
        self.store_payload(subject, &self.store.totals().last_seq.next().0.to_string());
    }

    fn store_payload(&mut self, subject: &str, payload: &str) {
        let (subject, mut matching) = (subject.as_bytes(), Vec::new());
        let content = Content { subject, headers: b"", payload: payload.as_bytes(), id: 0..0 };
        let (seq, _) = self.store.append(self.cx.time_of_day(), content, self.store.find_subject(subject));
        self.table.matching(subject, &mut matching);
        self.table.handle_added(&matching, seq);
    }

    /// Removes a message as a limit of the stream would.
    fn evict(&mut self, seq: u64) {
        let found = self.store.find(StreamSeq(seq)).unwrap().unwrap();
        let (table, mut cx) = self.lend();
        table.handle_removal(&mut cx, &found, true);
        self.store.remove(&found);
    }

    /// Fires the timers that are due, lets the consumer send all that it can, and returns what it has sent.
    fn run(&mut self) -> Vec<Sent> {
        while self.table.poll_timer(self.cx.now).is_some() {
            self.has_expired = self.drive(Consumer::handle_timeout) == Activity::Expired;
        }
        self.table.wake_stalled();
        while self.table.poll_awake().is_some() {
            self.send_dead_letters();
            let stop = std::iter::repeat_with(|| self.deliver_one()).find_map(Result::err).unwrap();
            self.drive(|consumer, cx| consumer.handle_stop(cx, stop, true));
            if stop == Stop::Paced {
                self.table.stall(self.id);
            }
        }
        self.outbox.release(&mut self.cx.outputs, CommitId::default());
        Sent::drain(&mut self.cx.outputs)
    }

    fn deliver_one(&mut self) -> Result<(), Stop> {
        let host = Arc::clone(&self.host);
        self.table[self.id].check_ready(self.cx.now)?;
        let next = self.drive(Consumer::peek)?;
        let removal = self.drive(|consumer, cx| consumer.deliver(cx, &mut &*host, &next))?;
        self.record(removal);
        Ok(())
    }

    fn send_dead_letters(&mut self) {
        let interest = self.drive(Consumer::dead_letter_interest);
        while let Some(seq) = self.table[self.id].next_dead_letter() {
            let removal = self.drive(|consumer, cx| consumer.send_dead_letter(cx, seq, interest, "receipt.")).unwrap();
            self.record(removal);
        }
    }

    /// Moves the clock on from one deadline to the next, as a shard would, and returns what was sent on the way.
    fn advance(&mut self, length: Nanos) -> Vec<Sent> {
        let (end, mut sent) = (self.cx.now + length, self.run());
        while let Some(at) = self.table.deadline().filter(|&at| at <= end) {
            self.cx.now = at.max(self.cx.now);
            sent.extend(self.run());
        }
        self.cx.now = end;
        sent
    }

    fn pull_to(&mut self, inbox: &str, request: Value) -> Vec<Sent> {
        let (payload, mut tail) = (request.to_string(), Vec::new());
        let message = Message::compose(b"pull", inbox.as_bytes(), b"", payload.as_bytes(), &mut tail);
        let command = Command { kind: CommandKind::Pull, message, client: ClientId(1), conn: ConnAddr::default() };
        self.drive(|consumer, cx| consumer.handle_pull(cx, &command, payload.as_bytes()));
        self.run()
    }

    /// Asks for `batch` messages, with no expiry.
    fn pull(&mut self, batch: u64) -> Vec<Sent> {
        self.pull_to("inbox.a", json!({"batch": batch}))
    }

    fn settle_with(&mut self, mut handle: impl FnMut(&mut Consumer, &mut ConsumerContext<'_>) -> Step) -> Vec<Sent> {
        loop {
            let Step { removal, is_done } = self.drive(&mut handle);
            self.record(removal);
            if is_done {
                return self.run();
            }
        }
    }

    fn ack(&mut self, delivery: &Sent, payload: &str) -> Vec<Sent> {
        let (about, ack) = (about(delivery), Ack::parse(payload.as_bytes()));
        self.settle_with(|consumer, cx| consumer.handle_ack(cx, &about, ack).unwrap())
    }

    fn info(&mut self) -> ConsumerInfo {
        self.drive(Consumer::describe).unwrap()
    }

    /// Gives the consumer a new config with the same filter, or one that needs a recount.
    fn update(&mut self, settings: Value) -> Vec<Sent> {
        let old = &mut self.table[self.id];
        let mut new = old.successor("S", checked_config(&self.stream, settings));
        let change = old.change_to(&new);
        assert!(!change.needs_cursor());
        new.take_over(old, None);
        self.table.replace(self.id, new);
        self.drive(Consumer::handle_registered);
        self.drive(|consumer, cx| consumer.handle_update(cx, change));
        self.run()
    }

    /// Replaces the consumer with what a restart would make of its logged progress.
    fn restart(&mut self) {
        let (old, mut note) = (self.table.remove(self.id), Vec::new());
        old.progress().write(&mut note, true);
        let mut new = old.successor("S", old.config().clone());
        new.read_progress(&mut Reader(&note)).unwrap();
        self.id = self.table.insert(new);
    }
}
