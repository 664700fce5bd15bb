// Key-Value buckets, object stores and direct gets, through nats.js.

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import { test } from "node:test";

import { jetstreamManager } from "@nats-io/jetstream";
import { Kvm } from "@nats-io/kv";
import { Objm } from "@nats-io/obj";

import { Broker, PATIENCE_MS } from "./broker.js";

async function setUp(t) {
  const broker = await Broker.start(t, { jetstream: true });
  const manager = await jetstreamManager(await broker.connect(), { timeout: PATIENCE_MS });
  return { manager, js: manager.jetstream() };
}

async function first(iterable, count = Infinity) {
  const items = [];
  for await (const item of iterable) if (items.push(item) === count) break;
  return items;
}

const change = (entry) => `${entry.revision} ${entry.operation} ${entry.key} ${entry.string()}`;

test("keys have revisions, a history and watchers", async (t) => {
  const { js, manager } = await setUp(t);
  const kv = await new Kvm(js).create("SETTINGS", { history: 3 });
  assert.equal(await kv.create("colour", "red"), 1);
  await assert.rejects(kv.create("colour", "blue"), /wrong last sequence/);
  assert.equal(await kv.update("colour", "green", 1), 2);
  await kv.put("size", "large");
  const watcher = await kv.watch();
  const seen = first(watcher, 3);
  assert.deepEqual((await first(await kv.history({ key: "colour" }))).map(change), [
    "1 PUT colour red",
    "2 PUT colour green",
  ]);

  const latest = await first(await manager.direct.getLastMessagesFor("KV_SETTINGS", { multi_last: ["$KV.SETTINGS.>"] }));
  assert.deepEqual(latest.map((message) => message.string()), ["green", "large"]);
  const batch = await first(await manager.direct.getBatch("KV_SETTINGS", { seq: 1, batch: 2 }));
  assert.deepEqual(batch.map((message) => message.seq), [1, 2]);

  await kv.purge("size");
  assert.deepEqual((await seen).map(change), ["2 PUT colour green", "3 PUT size large", "4 PURGE size "]);
  assert.deepEqual(await first(await kv.keys()), ["colour"]);
  assert.equal((await kv.get("colour", { revision: 1 })).string(), "red");
  assert.equal((await kv.status()).values, 3);
  assert.equal(await kv.destroy(), true);
});

test("a key with a time to live leaves a marker", async (t) => {
  const kv = await new Kvm((await setUp(t)).js).create("LEASES", { markerTTL: 2000 });
  const seen = first(await kv.watch(), 2);
  await kv.create("leader", "one", "2s");
  assert.deepEqual((await seen).map(change), ["1 PUT leader one", "2 PURGE leader "]);
});

test("an object is replaced, read back and sealed", async (t) => {
  const files = await new Objm((await setUp(t)).js).create("FILES");
  const data = new Uint8Array(randomBytes(1_000_000));
  await files.putBlob({ name: "report" }, new Uint8Array([1, 2, 3]));
  await files.putBlob({ name: "gone" }, new Uint8Array([4]));
  const info = await files.putBlob({ name: "report" }, data);
  await files.delete("gone");
  assert.deepEqual(await files.getBlob("report"), data);
  assert.equal(await files.getBlob("gone"), null);
  assert.deepEqual((await files.list()).map((found) => found.name), ["report"]);

  const status = await files.seal();
  assert.deepEqual([status.sealed, status.streamInfo.state.messages], [true, info.chunks + 2]);
  await assert.rejects(files.putBlob({ name: "late" }, data.subarray(0, 1)), /sealed/);
});
