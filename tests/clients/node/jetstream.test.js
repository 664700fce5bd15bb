// The flows of real applications, through @nats-io/jetstream.

import assert from "node:assert/strict";
import { test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";

import { AckPolicy, jetstreamManager, RetentionPolicy, StorageType } from "@nats-io/jetstream";
import { headers, nanos } from "@nats-io/transport-node";

import { Broker, eventually, PATIENCE_MS } from "./broker.js";

const HEARTBEAT_MS = 1000;
/** How much earlier than the test's clock the broker's may say that a delay is over. */
const CLOCK_SLACK_MS = 50;

const numbers = (count) => Array.from({ length: count }, (_, number) => String(number));
const texts = (messages) => messages.map((message) => message.string());
const sameSet = (got, want) => assert.deepEqual(got.toSorted(), want.toSorted());
const notBefore = (start, delayMs) => assert.ok(performance.now() - start >= delayMs - CLOCK_SLACK_MS);

async function all(iterable) {
  const items = [];
  for await (const item of iterable) items.push(item);
  return items;
}

async function connect(broker) {
  const client = await broker.connect({ maxReconnectAttempts: -1, reconnectTimeWait: 20 });
  const manager = await jetstreamManager(client, { timeout: PATIENCE_MS });
  return { client, manager, js: manager.jetstream() };
}

/** Starts a broker with the stream ORDERS, and returns a connection and what the tests do with it. */
async function setUp(t, config = {}) {
  const broker = await Broker.start(t, { jetstream: true });
  const { client, manager, js } = await connect(broker);
  await manager.streams.add({ name: "ORDERS", subjects: ["orders.>"], ...config });
  return {
    broker,
    client,
    manager,
    js,
    state: async () => (await manager.streams.info("ORDERS")).state,
    /** Publishes without waiting in between, and returns the sequences. */
    store: (subject, payloads) => Promise.all(payloads.map(async (text) => (await js.publish(subject, text)).seq)),
    async addConsumer(name, settings = {}) {
      await manager.consumers.add("ORDERS", { durable_name: name, ack_policy: AckPolicy.Explicit, ...settings });
      return settings.deliver_subject ? js.consumers.getPushConsumer("ORDERS", name) : js.consumers.get("ORDERS", name);
    },
    async crash() {
      const oldId = client.info.server_id;
      await broker.restart();
      await eventually("the client reconnects", () => client.info && client.info.server_id !== oldId);
      await client.flush();
    },
  };
}

async function pull(consumer, count) {
  const messages = await all(await consumer.fetch({ max_messages: count, expires: PATIENCE_MS }));
  assert.equal(messages.length, count);
  return messages;
}

/** Consumes until the test ends, acknowledging each message and adding its payload to `payloads`. */
async function consumeInto(t, consumer, payloads, options = {}) {
  const callback = (message) => {
    message.ack();
    payloads.push(message.string());
  };
  const messages = await consumer.consume({ ...options, callback });
  t.after(() => messages.stop());
  return messages;
}

const arrival = (payloads, count) => eventually(`${count} messages arrive`, () => payloads.length >= count);

test("streams are created, listed, updated and deleted", async (t) => {
  const { manager, store } = await setUp(t, { metadata: { team: "shop" } });
  await manager.streams.add({ name: "AUDIT", storage: StorageType.Memory });
  assert.deepEqual(await all(manager.streams.names()), ["AUDIT", "ORDERS"]);
  const [{ config }] = await all(manager.streams.list("orders.new"));
  assert.deepEqual([config.storage, config.duplicate_window, config.metadata.team], ["file", nanos(120_000), "shop"]);
  assert.equal((await manager.getAccountInfo()).streams, 2);
  await manager.streams.add(config);
  await assert.rejects(manager.streams.add({ ...config, max_msgs: 2 }), { code: 10058 });

  await store("orders.new", numbers(5));
  assert.equal((await manager.streams.update("ORDERS", { max_msgs: 2 })).state.first_seq, 4);
  assert.ok(await manager.streams.delete("ORDERS"));
  await assert.rejects(manager.streams.info("ORDERS"), { code: 10059 });
});

test("consumers are created, listed, updated and deleted", async (t) => {
  const { manager, store, addConsumer } = await setUp(t);
  await store("orders.new", numbers(3));
  await store("orders.paid", numbers(2));
  await addConsumer("all");
  const paid = await addConsumer("paid", { filter_subject: "orders.paid" });
  await assert.rejects(addConsumer("all", { max_deliver: 5 }), { code: 10148 });
  assert.equal((await manager.consumers.update("ORDERS", "all", { max_deliver: 5 })).config.max_deliver, 5);
  const infos = await all(manager.consumers.list("ORDERS"));
  assert.deepEqual(Object.fromEntries(infos.map((info) => [info.name, info.num_pending])), { all: 5, paid: 2 });
  assert.ok(await paid.delete());
  await assert.rejects(paid.info(), { code: 10014 });
});

for (const storage of Object.values(StorageType)) {
  test(`publishes to ${storage} storage are acknowledged in order`, async (t) => {
    const { manager, js, store } = await setUp(t, { storage });
    assert.deepEqual(await js.publish("orders.new", "first"), { stream: "ORDERS", seq: 1, duplicate: false });
    const sequences = numbers(1000).map((_, index) => index + 2);
    assert.deepEqual(await store("orders.paid", numbers(1000)), sequences);
    const { state } = await manager.streams.info("ORDERS", { subjects_filter: ">" });
    assert.deepEqual(state.subjects, { "orders.new": 1, "orders.paid": 1000 });
  });
}

test("duplicates and failed guards store nothing", async (t) => {
  const { js, state } = await setUp(t);
  await js.publish("orders.a", "", { msgID: "a" });
  await js.publish("orders.b", "", { msgID: "b" });
  assert.deepEqual(await js.publish("orders.a", "", { msgID: "a" }), { stream: "ORDERS", seq: 1, duplicate: true });
  for (const [guard, wrong, right, code] of [
    ["lastMsgID", "a", "b", 10070],
    ["lastSequence", 2, 3, 10071],
    ["lastSubjectSequence", 1, 4, 10071],
    ["streamName", "OTHER", "ORDERS", 10060],
  ]) {
    await assert.rejects(js.publish("orders.a", "", { expect: { [guard]: wrong } }), { code });
    await js.publish("orders.a", "", { expect: { [guard]: right } });
  }
  assert.equal((await state()).last_seq, 6);
});

for (const api of ["streams", "direct"]) {
  test(`stored messages are read through the ${api} API, and deleted`, async (t) => {
    const { manager, js, store } = await setUp(t, { allow_direct: api === "direct" });
    const get = (query) => manager[api].getMessage("ORDERS", query);
    const tagged = headers();
    tagged.set("Tag", "x");
    await js.publish("orders.a", "first", { headers: tagged });
    await store("orders.b", ["second", "third"]);
    const first = await get({ seq: 1 });
    assert.deepEqual([first.subject, first.seq, first.string()], ["orders.a", 1, "first"]);
    assert.equal(first.header.get("Tag"), "x");
    assert.equal((await get({ last_by_subj: "orders.b" })).string(), "third");
    assert.ok(await manager.streams.deleteMessage("ORDERS", 3));
    assert.equal((await get({ last_by_subj: "orders.b" })).string(), "second");
    assert.equal(await get({ seq: 3 }), null);
  });
}

test("a purge takes a subject, a sequence or a count to keep", async (t) => {
  const { manager, store, state } = await setUp(t);
  await store("orders.a", numbers(10));
  await store("orders.b", numbers(5));
  for (const [options, purged, firstSeq] of [
    [{ filter: "orders.b" }, 5, 1],
    [{ seq: 4 }, 3, 4],
    [{ keep: 2 }, 5, 9],
    [undefined, 2, 16],
  ]) {
    assert.equal((await manager.streams.purge("ORDERS", options)).purged, purged);
    assert.equal((await state()).first_seq, firstSeq);
  }
});

test("a fetch ends at its count or its deadline", async (t) => {
  const { store, addConsumer } = await setUp(t);
  const consumer = await addConsumer("worker", { filter_subjects: ["orders.new", "orders.paid"] });
  await store("orders.paid", ["a"]);
  await store("orders.other", ["skipped"]);
  await store("orders.new", ["b", "c"]);
  const messages = await pull(consumer, 2);
  assert.deepEqual(texts(messages), ["a", "b"]);
  const { subject, info } = messages[1];
  assert.deepEqual([subject, info.stream, info.consumer], ["orders.new", "ORDERS", "worker"]);
  assert.deepEqual([info.streamSequence, info.deliverySequence, info.pending], [3, 2, 1]);
  assert.deepEqual(texts(await all(await consumer.fetch({ max_messages: 5, expires: 1000 }))), ["c"]);

  const waiting = consumer.next({ expires: PATIENCE_MS });
  await eventually("the request waits", async () => (await consumer.info()).num_waiting === 1);
  await store("orders.new", ["d"]);
  assert.equal((await waiting).string(), "d");
});

test("a fetch by bytes takes only what fits", async (t) => {
  const { store, addConsumer } = await setUp(t);
  await store("orders.new", Array(5).fill("x".repeat(1000)));
  const consumer = await addConsumer("worker");
  const [batch, sequences] = [await consumer.fetch({ max_bytes: 2500, expires: PATIENCE_MS }), []];
  const read = async () => {
    for await (const message of batch) sequences.push(message.seq);
  };
  await assert.rejects(read, { code: 409, message: "message size exceeds maxbytes" });
  assert.deepEqual(sequences, [1, 2]);
  assert.equal((await consumer.next()).seq, 3);
});

test("a continuous pull refills its buffer, and hears heartbeats while idle", async (t) => {
  const { store, addConsumer } = await setUp(t);
  const consumers = [{ max_messages: 50 }, { max_bytes: 4096 }].map(async (buffer, index) => {
    const [consumer, payloads] = [await addConsumer(`worker${index}`), []];
    const messages = await consumeInto(t, consumer, payloads, { ...buffer, idle_heartbeat: HEARTBEAT_MS });
    let heard;
    (async () => {
      for await (const status of messages.status()) if (status.type === "heartbeat") heard = status;
    })();
    return { payloads, isIdle: () => heard?.lastConsumerSequence === 1000 && heard.lastStreamSequence === 1000 };
  });
  const readers = await Promise.all(consumers);
  await store("orders.new", numbers(1000));
  await eventually("a heartbeat names the last message", () => readers.every((reader) => reader.isIdle()));
  await store("orders.new", ["late"]);
  for (const { payloads } of readers) {
    await arrival(payloads, 1001);
    assert.deepEqual(payloads, [...numbers(1000), "late"]);
  }
});

test("a backlog is pushed under flow control", async (t) => {
  const { store, addConsumer } = await setUp(t);
  const [backlog, payloads] = [numbers(500).map((number) => number.padEnd(16 << 10)), []];
  await store("orders.new", backlog);
  const settings = { deliver_subject: "to.reader", flow_control: true, idle_heartbeat: nanos(HEARTBEAT_MS) };
  await consumeInto(t, await addConsumer("reader", settings), payloads);
  await arrival(payloads, backlog.length);
  assert.ok(payloads.every((payload, index) => payload === backlog[index]));
});

test("a queue group shares a push consumer", async (t) => {
  const { broker, store, addConsumer } = await setUp(t);
  await addConsumer("shared", { deliver_subject: "to.shared", deliver_group: "workers" });
  const shares = [[], []];
  for (const share of shares) {
    const { client, js } = await connect(broker);
    await consumeInto(t, await js.consumers.getPushConsumer("ORDERS", "shared"), share);
    await client.flush();
  }
  await store("orders.new", numbers(300));
  await eventually("all arrive", () => shares.flat().length >= 300);
  sameSet(shares.flat(), numbers(300));
});

test("an ordered consumer resumes after a crash", async (t) => {
  const { js, store, crash } = await setUp(t);
  const [sent, payloads] = [numbers(200), []];
  await store("orders.new", sent.slice(0, 100));
  const callback = (message) => void payloads.push(message.string());
  const messages = await (await js.consumers.get("ORDERS")).consume({ callback, idle_heartbeat: HEARTBEAT_MS });
  t.after(() => messages.stop());
  await arrival(payloads, 100);
  await crash();
  await store("orders.new", sent.slice(100));
  await arrival(payloads, 200);
  assert.deepEqual(payloads, sent);
});

test("each kind of ack has its effect", async (t) => {
  const { client, store, addConsumer } = await setUp(t);
  const consumer = await addConsumer("worker");
  await store("orders.new", ["ack", "term", "next", "nak", "delay", "following"]);
  const [acked, terminated, replaced, refused, delayed] = await pull(consumer, 5);
  acked.ack();
  terminated.term("unreadable");
  const inbox = client.subscribe("following", { max: 1, timeout: PATIENCE_MS });
  replaced.next("following");
  const [following] = await all(inbox);
  assert.equal(following.string(), "following");

  const [start, delayMs] = [performance.now(), 300];
  refused.nak();
  delayed.nak(delayMs);
  const again = await pull(consumer, 2);
  notBefore(start, delayMs);
  assert.deepEqual(texts(again), ["nak", "delay"]);
  for (const message of again) {
    assert.equal(message.info.deliveryCount, 2);
    assert.ok(await message.ackAck());
  }
  const info = await consumer.info();
  assert.deepEqual([info.num_ack_pending, info.ack_floor.stream_seq], [1, 5]);
});

test("working() restarts the ack wait", async (t) => {
  const ackWaitMs = 2000;
  const { store, addConsumer } = await setUp(t);
  const consumer = await addConsumer("worker", { ack_wait: nanos(ackWaitMs) });
  await store("orders.new", ["slow"]);
  const [message] = await pull(consumer, 1);
  await sleep(ackWaitMs / 8);
  const start = performance.now();
  message.working();
  assert.deepEqual(texts(await pull(consumer, 1)), ["slow"]);
  notBefore(start, ackWaitMs);
});

test("workers empty a work queue", async (t) => {
  const { broker, store, state, addConsumer } = await setUp(t, { retention: RetentionPolicy.Workqueue });
  await addConsumer("workers");
  await assert.rejects(addConsumer("rival", { filter_subject: "orders.new" }), { code: 10100 });
  const done = [];
  for (const { js } of await Promise.all(numbers(4).map(() => connect(broker)))) {
    await consumeInto(t, await js.consumers.get("ORDERS", "workers"), done, { max_messages: 10 });
  }
  await store("orders.new", numbers(500));
  await eventually("the queue is empty", async () => (await state()).messages === 0);
  sameSet(done, numbers(500));
});

test("confirmed work survives a crash", async (t) => {
  const { js, store, addConsumer, crash } = await setUp(t, { retention: RetentionPolicy.Workqueue });
  const [consumer, jobs] = [await addConsumer("worker", { ack_wait: nanos(2000) }), numbers(20)];
  for (const job of jobs) await js.publish("orders.new", job, { msgID: job });
  for (const message of (await pull(consumer, 10)).slice(0, 5)) assert.ok(await message.ackAck());
  await crash();

  assert.deepEqual(await js.publish("orders.new", "", { msgID: "19" }), { stream: "ORDERS", seq: 20, duplicate: true });
  const left = new Set();
  while (left.size < 15) {
    const [message] = await pull(consumer, 1);
    left.add(message.string());
    assert.ok(await message.ackAck());
  }
  sameSet([...left], jobs.slice(5));
  assert.deepEqual(await store("orders.new", ["next"]), [21]);
});
