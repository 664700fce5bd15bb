// The flows of real applications, through nats.js.

import assert from "node:assert/strict";
import { test } from "node:test";
import { setImmediate as nextTurn } from "node:timers/promises";

import { headers } from "@nats-io/transport-node";

import { Broker, eventually, PATIENCE_MS } from "./broker.js";

const numbers = (count) => Array.from({ length: count }, (_, number) => String(number));
const texts = (messages) => messages.map((message) => message.string());
const sameSet = (got, want) => assert.deepEqual(got.toSorted(), want.toSorted());

/** Subscribes, waits until the broker knows, and returns the array that messages will be added to. */
async function collect(client, subject, options = {}) {
  const messages = [];
  client.subscribe(subject, { ...options, callback: (_, message) => void messages.push(message) });
  await client.flush();
  return messages;
}

/** Answers each request on `subject` with `prefix` and the request's payload. */
async function serve(client, subject, prefix) {
  client.subscribe(subject, { callback: (_, request) => void request.respond(prefix + request.string()) });
  await client.flush();
}

/** Flushes in turn: with publishers first, the clients after them have received everything. */
async function flush(...clients) {
  for (const client of clients) await client.flush();
}

async function setUp(t, count) {
  const broker = await Broker.start(t);
  return Promise.all(Array.from({ length: count }, () => broker.connect()));
}

test("wildcards select subjects", async (t) => {
  const [publisher, listener] = await setUp(t, 2);
  const star = await collect(listener, "orders.*");
  const tail = await collect(listener, "orders.>");
  for (const subject of ["orders", "orders.new", "orders.eu.new", "other.new"]) publisher.publish(subject, subject);
  await flush(publisher, listener);
  assert.deepEqual(texts(star), ["orders.new"]);
  assert.deepEqual(texts(tail), ["orders.new", "orders.eu.new"]);
});

test("headers arrive with their repeats", async (t) => {
  const [publisher, listener] = await setUp(t, 2);
  const messages = await collect(listener, "a");
  const sent = headers();
  sent.append("Via", "one");
  sent.append("Via", "two");
  publisher.publish("a", "body", { headers: sent });
  await flush(publisher, listener);
  assert.deepEqual(texts(messages), ["body"]);
  assert.deepEqual(messages[0].headers.values("Via"), ["one", "two"]);
});

test("concurrent requests get their own answers", async (t) => {
  const [responder, client] = await setUp(t, 2);
  await serve(responder, "greet", "hello ");
  // `noMux` makes a subscription for each request; the default shares one.
  for (const noMux of [false, true]) {
    const requests = numbers(200).map((number) => client.request("greet", number, { timeout: PATIENCE_MS, noMux }));
    const expected = numbers(200).map((number) => `hello ${number}`);
    assert.deepEqual(texts(await Promise.all(requests)), expected);
  }
});

test("a request that nobody hears fails at once", async (t) => {
  const [client] = await setUp(t, 1);
  await assert.rejects(client.request("help", "", { timeout: PATIENCE_MS }), (error) => error.isNoResponders());
});

test("a scattered request gathers every answer", async (t) => {
  const [client, ...responders] = await setUp(t, 6);
  await Promise.all(responders.map((responder, index) => serve(responder, "census", String(index))));
  const gathered = [];
  const answers = await client.requestMany("census", "", { strategy: "count", maxMessages: 5, maxWait: PATIENCE_MS });
  for await (const answer of answers) gathered.push(answer);
  sameSet(texts(gathered), numbers(5));
});

test("a queue group shares the work", async (t) => {
  const [publisher, ...members] = await setUp(t, 5);
  const shares = await Promise.all(members.map((member) => collect(member, "jobs", { queue: "workers" })));
  for (const job of numbers(1000)) publisher.publish("jobs", job);
  await flush(publisher, ...members);
  assert.ok(shares.every((share) => share.length > 0));
  sameSet(texts(shares.flat()), numbers(1000));
});

test("auto-unsubscribe ends the subscription at the broker", async (t) => {
  const [publisher, listener] = await setUp(t, 2);
  const messages = await collect(listener, "a", { max: 3 });
  for (const number of numbers(10)) publisher.publish("a", number);
  await flush(publisher, listener);
  assert.deepEqual(texts(messages), numbers(3));
  // The library hides extra messages from the subscription, but still counts them.
  assert.equal(listener.stats().inMsgs, 3);
});

test("workers that drain under load lose nothing", async (t) => {
  const [publisher, ...workers] = await setUp(t, 5);
  const shares = await Promise.all(workers.map((worker) => collect(worker, "jobs", { queue: "workers" })));
  const jobs = numbers(20_000);
  const drains = [];
  for (const [index, job] of jobs.entries()) {
    publisher.publish("jobs", job);
    if (index > 0 && index % 5000 === 0) drains.push(workers[index / 5000].drain());
    if (index % 250 === 0) await nextTurn();
  }
  await Promise.all(drains);
  await eventually("every job is done", () => shares.flat().length >= jobs.length);
  sameSet(texts(shares.flat()), jobs);
});

test("payloads may reach the advertised maximum", async (t) => {
  const [publisher, listener] = await setUp(t, 2);
  const messages = await collect(listener, "a");
  assert.equal(publisher.info.max_payload, 1 << 20);
  assert.throws(() => publisher.publish("a", new Uint8Array((1 << 20) + 1)), /max_payload/);
  const payload = Buffer.alloc(1 << 20, "\r\nPING\r\n\0");
  publisher.publish("a", payload);
  await flush(publisher, listener);
  assert.ok(payload.equals(messages[0].data));
});

test("the library measures a round trip", async (t) => {
  const [client] = await setUp(t, 1);
  assert.ok((await client.rtt()) >= 0);
  assert.equal(client.info.client_ip, "127.0.0.1");
});

test("a subscription outlives a restart of the broker", async (t) => {
  const broker = await Broker.start(t);
  const listener = await broker.connect({ maxReconnectAttempts: -1, reconnectTimeWait: 20 });
  const messages = await collect(listener, "a");
  const firstId = listener.info.server_id;
  const reconnected = (async () => {
    for await (const status of listener.status()) if (status.type === "reconnect") return;
  })();
  await broker.restart();
  await reconnected;
  await listener.flush();
  const publisher = await broker.connect();
  publisher.publish("a", "again");
  await flush(publisher, listener);
  assert.deepEqual(texts(messages), ["again"]);
  assert.notEqual(listener.info.server_id, firstId);
});

test("no-echo hides only a client's own messages", async (t) => {
  const broker = await Broker.start(t);
  const [quiet, other] = [await broker.connect({ noEcho: true }), await broker.connect()];
  const [own, others] = [await collect(quiet, "room"), await collect(other, "room")];
  quiet.publish("room", "mine");
  await quiet.flush();
  other.publish("room", "theirs");
  await flush(other, quiet);
  assert.deepEqual(texts(own), ["theirs"]);
  assert.deepEqual(texts(others), ["mine", "theirs"]);
});
