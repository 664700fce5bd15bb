//! One stream on a fake host, a simulated disk and a virtual clock, with no shard around it.

use std::sync::Arc;

use serde_json::{Value, json};

use super::Stream;
use crate::base::ids::{AccountId, ClientId, ConnAddr, ShardId};
use crate::base::time::{MILLISECOND, Nanos, SECOND, SteadyTime};
use crate::config::GLOBAL_ACCOUNT;
use crate::jetstream::address::{Address, CommandKind, StreamSlot};
use crate::jetstream::api::{Storage, StreamConfig, StreamDefaults};
use crate::jetstream::catalog::account::{Capacity, EffectiveLimits, JetStreamAccount};
use crate::jetstream::catalog::memory_limit::MemoryLimit;
use crate::jetstream::catalog::registry::Place;
use crate::jetstream::context::{Command, Context};
use crate::jetstream::host::fake::{FakeHost, Sent};
use crate::protocol::Message;
use crate::sim::disk::{Image, SimDisk};
use crate::store::{self, Folder};
use crate::subject::filter_matches;

/// Stands in for the stream's shard.
struct Fixture {
    host: Arc<FakeHost>,
    cx: Context,
    account: Arc<JetStreamAccount>,
    stream: Stream,
    disk: SimDisk,
    /// While this is set, the stream's requests to the disk wait.
    is_disk_stalled: bool,
}

/// Fills in the name `S`, the subjects `s.>` and memory storage, unless `settings` has others.
fn config_with(settings: Value) -> Value {
    let mut config = json!({"name": "S", "subjects": ["s.>"], "storage": "memory"});
    config.as_object_mut().unwrap().extend(settings.as_object().unwrap().clone());
    config
}

fn summaries(sent: &[Sent]) -> Vec<&str> {
    sent.iter().map(Sent::summary).collect()
}

impl Fixture {
    fn new(settings: Value) -> Self {
        let host = FakeHost::new();
        host.state().clients.insert("inbox".into());
        let address = Address { account: AccountId::GLOBAL, shard: ShardId(0), slot: StreamSlot(0), generation: 1 };
        let mut cx = Context::new(address.shard, Arc::<FakeHost>::clone(&host), 0);
        cx.now = SteadyTime::ZERO + 1000 * SECOND;
        cx.outputs.speak_for(address);
        let account = Arc::new(JetStreamAccount::named(GLOBAL_ACCOUNT.into()));
        account.set_effective_limits(Some(EffectiveLimits::default()));
        let config: StreamConfig = serde_json::from_value(config_with(settings)).unwrap();
        let config = Arc::new(config.checked(&StreamDefaults::default(), false).unwrap());
        let place = Place { address, js_account: Arc::clone(&account), listing: Arc::default() };
        let stream = Stream::create(&*host, place, config, cx.time_of_day(), (Folder(1), 0));
        let disk = SimDisk::new(Image::blank(), 0);
        store::open_root(&disk).unwrap();
        let mut fixture = Self { host, cx, account, stream, disk, is_disk_stalled: false };
        fixture.run();
        fixture
    }

    /// Gives the stream slices until it has nothing more to do, and returns what it has sent.
    fn run(&mut self) -> Vec<Sent> {
        while !self.stream.is_gone() {
            let mut has_more = self.stream.run(&mut self.cx, &mut &*self.host, false);
            while !self.is_disk_stalled
                && let Some(request) = self.stream.poll_request()
            {
                has_more = true;
                if let Some(completion) = request.run(&self.disk) {
                    self.stream.handle_completion(self.cx.now, completion);
                }
            }
            if !has_more {
                break;
            }
        }
        Sent::drain(&mut self.cx.outputs)
    }

    /// Moves the clock on from one deadline to the next, and returns what was sent on the way.
    fn advance(&mut self, length: Nanos) -> Vec<Sent> {
        let (end, mut sent) = (self.cx.now + length, Vec::new());
        while let Some(at) = self.stream.deadline().filter(|&at| at <= end) {
            self.cx.now = at.max(self.cx.now + Nanos(1));
            sent.extend(self.run());
        }
        self.cx.now = end.max(self.cx.now);
        sent
    }

    fn handle(&mut self, kind: CommandKind, subject: &str, headers: &str, payload: &str) -> Vec<Sent> {
        let mut tail = Vec::new();
        let message = Message::compose(subject.as_bytes(), b"inbox", headers.as_bytes(), payload.as_bytes(), &mut tail);
        self.stream.handle(&mut self.cx, &Command { kind, message, client: ClientId(1), conn: ConnAddr::default() });
        self.run()
    }

    /// The kind of command as which a message to `subject` would reach the stream.
    fn route(&self, subject: &str) -> Option<CommandKind> {
        let state = self.host.state();
        let found =
            state.subscriptions.iter().find(|(filter, _)| filter_matches(filter.as_bytes(), subject.as_bytes()));
        found.map(|&(_, kind)| kind)
    }

    /// Sends a message, with `inbox` as its reply subject, to a subject that the stream subscribes to.
    fn send(&mut self, subject: &str, payload: &str) -> Vec<Sent> {
        self.handle(self.route(subject).expect("the stream subscribes to it"), subject, "", payload)
    }

    fn request(&mut self, endpoint: &str, payload: &str) -> Value {
        let sent = self.handle(CommandKind::Request, &format!("$JS.API.{endpoint}"), "", payload);
        sent.iter().find(|it| it.destination == "inbox").expect("the request is answered").json()
    }

    fn add_consumer(&mut self, name: &str, mut config: Value) {
        config["durable_name"] = name.into();
        config["ack_policy"] = "explicit".into();
        let request = json!({"stream_name": "S", "config": config}).to_string();
        assert_eq!(self.request(&format!("CONSUMER.CREATE.S.{name}"), &request)["name"], name);
    }

    fn pull(&mut self, consumer: &str, batch: u64) -> Vec<Sent> {
        self.send(&format!("$JS.API.CONSUMER.MSG.NEXT.S.{consumer}"), &batch.to_string())
    }

    fn message_count(&mut self) -> u64 {
        self.request("STREAM.INFO.S", "")["state"]["messages"].as_u64().unwrap()
    }
}

#[test]
fn neither_an_ack_nor_a_delivery_leaves_before_the_message_is_on_the_disk() {
    let mut it = Fixture::new(json!({"storage": "file"}));
    it.add_consumer("C", json!({}));
    it.pull("C", 1);
    it.is_disk_stalled = true;
    assert_eq!(it.send("s.a", "hello"), []);
    it.is_disk_stalled = false;
    assert_eq!(summaries(&it.run()), [r#"{"stream":"S","seq":1}"#, "hello"]);
}

#[test]
fn the_reply_to_a_readers_ack_waits_until_the_progress_is_on_the_disk() {
    let mut it = Fixture::new(json!({"storage": "file"}));
    it.add_consumer("C", json!({}));
    it.send("s.a", "hello");
    let delivery = it.pull("C", 1).remove(0);
    it.is_disk_stalled = true;
    assert_eq!(it.send(&delivery.reply, "+ACK"), []);
    it.is_disk_stalled = false;
    assert_eq!(summaries(&it.run()), [""]);
}

#[test]
fn a_message_goes_when_it_reaches_max_age() {
    let mut it = Fixture::new(json!({"max_age": 10 * SECOND}));
    it.send("s.a", "");
    it.advance(10 * SECOND - MILLISECOND);
    assert_eq!(it.message_count(), 1);
    it.advance(100 * MILLISECOND);
    assert_eq!(it.host.quota.used_bytes(Storage::Memory), 0, "a timer removed it, and no command");
    assert_eq!(it.message_count(), 0);
}

#[test]
fn an_id_is_a_duplicate_only_within_the_window() {
    let mut it = Fixture::new(json!({"duplicate_window": 10 * SECOND}));
    let acks = [0, 9, 2].map(|seconds| {
        it.advance(seconds * SECOND);
        let ack = it.handle(CommandKind::Publish, "s.a", "NATS/1.0\r\nNats-Msg-Id: x\r\n\r\n", "")[0].json();
        (ack["seq"].as_u64().unwrap(), ack["duplicate"] == true)
    });
    assert_eq!(acks, [(1, false), (1, true), (2, false)]);
}

#[test]
fn an_interest_stream_keeps_a_message_until_the_last_consumer_is_done_with_it() {
    let mut it = Fixture::new(json!({"retention": "interest"}));
    ["A", "B", "C"].into_iter().for_each(|name| it.add_consumer(name, json!({})));
    it.send("s.a", "");
    for name in ["A", "B"] {
        let delivery = it.pull(name, 1).remove(0);
        it.send(&delivery.reply, "+ACK");
        assert_eq!(it.message_count(), 1);
    }
    it.request("CONSUMER.DELETE.S.C", "");
    assert_eq!(it.message_count(), 0);
}

#[test]
fn one_ack_can_settle_and_ask_for_the_next_message_of_a_work_queue() {
    let mut it = Fixture::new(json!({"retention": "workqueue"}));
    it.add_consumer("C", json!({}));
    it.send("s.a", "first");
    it.send("s.a", "second");
    let delivery = it.pull("C", 1).remove(0);
    assert_eq!(summaries(&it.send(&delivery.reply, "+NXT")), ["second"]);
    assert_eq!(it.message_count(), 1);
}

#[test]
fn a_delivery_to_a_busy_reader_is_made_once_the_reader_has_room() {
    let mut it = Fixture::new(json!({}));
    it.add_consumer("C", json!({}));
    it.send("s.a", "hello");
    it.host.state().busy.insert("inbox".into());
    assert_eq!(it.pull("C", 1), []);
    it.host.state().busy.clear();
    assert_eq!(summaries(&it.advance(MILLISECOND)), ["hello"]);
}

#[test]
fn an_unused_consumer_is_deleted_with_its_subscriptions_and_its_watch() {
    let mut it = Fixture::new(json!({}));
    it.add_consumer("C", json!({"deliver_subject": "d", "inactive_threshold": 5 * SECOND}));
    it.advance(5 * SECOND - MILLISECOND);
    assert_eq!(it.host.state().watches, ["d"]);
    it.advance(MILLISECOND);
    let state = it.host.state();
    assert!(state.watches.is_empty());
    assert_eq!(state.subscriptions, [("s.>".into(), CommandKind::Publish)]);
}

#[test]
fn the_servers_quota_takes_the_message_that_crosses_it_and_no_more() {
    let mut it = Fixture::new(json!({}));
    it.host.quota.set_capacity(Capacity { memory_bytes: 100, file_bytes: 0 });
    assert_eq!(it.send("s.a", &"x".repeat(100))[0].json()["seq"], 1);
    assert_eq!(it.send("s.a", "")[0].json()["error"]["description"], "insufficient resources");
    it.request("STREAM.PURGE.S", "");
    assert_eq!(it.send("s.a", "")[0].json()["seq"], 2);
}

#[test]
fn once_memory_is_spent_a_file_stream_takes_only_messages_that_need_none() {
    let mut it = Fixture::new(json!({"storage": "file"}));
    it.cx.limits.memory = Arc::new(MemoryLimit::new(Some(800)));
    it.cx.limits.memory.report(0, 900);
    assert_eq!(it.send("s.a", "")[0].json()["seq"], 1);
    assert!(it.stream.reported.memory_bytes > 0);
    it.cx.limits.memory.report(900, 901);
    assert_eq!(it.send("s.b", "")[0].json()["error"]["err_code"], 10023);
    let with_id = it.handle(it.route("s.a").unwrap(), "s.a", "NATS/1.0\r\nNats-Msg-Id: 1\r\n\r\n", "");
    assert_eq!(with_id[0].json()["error"]["err_code"], 10023);
    assert_eq!(it.send("s.a", "")[0].json()["seq"], 2);
}

#[test]
fn an_update_moves_the_subscriptions_only_if_the_catalog_grants_its_subjects() {
    let mut it = Fixture::new(json!({}));
    it.host.state().captured.insert("taken".into());
    let refusal = it.request("STREAM.UPDATE.S", &config_with(json!({"subjects": ["taken"]})).to_string());
    assert!(refusal["error"].is_object() && it.route("s.a").is_some());
    it.request("STREAM.UPDATE.S", &config_with(json!({"subjects": ["free"]})).to_string());
    assert_eq!(["s.a", "free"].map(|subject| it.route(subject)), [None, Some(CommandKind::Publish)]);
    assert_eq!(it.host.state().catalog_calls, ["update", "confirm_update"]);
}

#[test]
fn an_update_and_the_commands_behind_it_wait_for_the_catalog() {
    let mut it = Fixture::new(json!({}));
    it.host.state().undecided = Some(Vec::new());
    let config = config_with(json!({"subjects": ["s.>", "t"], "max_msg_size": 1})).to_string();
    assert_eq!(it.handle(CommandKind::Request, "$JS.API.STREAM.UPDATE.S", "", &config), []);
    assert_eq!(it.send("s.a", "too long"), []);
    assert!(it.advance(SECOND).is_empty() && it.route("t").is_none());
    it.host.agree();
    assert!(it.advance(SECOND).is_empty(), "the old subjects are not free yet");
    it.host.agree();
    let [update, publish] = &it.advance(SECOND)[..] else { panic!("both are answered") };
    assert_eq!(update.json()["config"]["max_msg_size"], 1);
    assert_eq!(publish.json()["error"]["err_code"], 10054);
    assert_eq!(it.host.state().catalog_calls, ["update", "confirm_update"]);
}

#[test]
fn a_deletion_is_answered_only_once_the_catalog_has_freed_the_name() {
    let mut it = Fixture::new(json!({"storage": "file"}));
    it.host.state().undecided = Some(Vec::new());
    assert_eq!(it.handle(CommandKind::Request, "$JS.API.STREAM.DELETE.S", "", ""), []);
    assert!(it.advance(SECOND).is_empty() && !it.stream.is_gone());
    it.host.agree();
    assert_eq!(it.advance(MILLISECOND)[0].json()["success"], true);
    assert!(it.stream.is_gone());
    assert_eq!(it.host.state().catalog_calls, ["removal"]);
}

#[test]
fn a_deleted_stream_leaves_nothing_behind_in_its_host() {
    let mut it = Fixture::new(json!({"storage": "file", "allow_direct": true}));
    it.add_consumer("C", json!({"deliver_subject": "d"}));
    it.send("s.a", "hello");
    assert!(it.host.quota.used_bytes(Storage::File) > 0);
    assert_eq!(it.request("STREAM.DELETE.S", "")["success"], true);
    let state = it.host.state();
    assert!(it.stream.is_gone() && state.subscriptions.is_empty() && state.watches.is_empty());
    assert_eq!(state.catalog_calls, ["removal"]);
    assert_eq!(it.host.quota.used_bytes(Storage::File), 0);
}

#[test]
fn a_stream_is_unsubscribed_and_lets_nothing_expire_while_its_account_has_no_jetstream() {
    let mut it = Fixture::new(json!({"max_age": SECOND}));
    it.send("s.a", "");
    it.account.set_effective_limits(None);
    it.stream.follow_account(&*it.host);
    it.advance(60 * SECOND);
    assert!(it.route("s.a").is_none() && it.host.quota.used_bytes(Storage::Memory) > 0);
    it.account.set_effective_limits(Some(EffectiveLimits::default()));
    it.stream.follow_account(&*it.host);
    assert!(it.route("s.a").is_some());
    assert_eq!(it.message_count(), 0);
}

#[test]
fn a_batch_of_direct_gets_that_outlasts_a_slice_has_each_message_once() {
    let mut it = Fixture::new(json!({"allow_direct": true}));
    let payloads: Vec<_> = (0..600).map(|number| format!("{number:0999}")).collect();
    payloads.iter().for_each(|payload| _ = it.send("s.a", payload));
    let mut sent = it.send("$JS.API.DIRECT.GET.S", r#"{"seq":1,"batch":1000}"#);
    assert_eq!(sent.pop().unwrap().summary(), "204 EOB");
    assert!(sent.iter().map(|it| &it.payload).eq(&payloads));
}
