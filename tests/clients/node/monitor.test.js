// The monitoring port's front page in headless Chromium, which is driven through its debugging pipe.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { test } from "node:test";

import { Broker, HOST, eventually, reservePort } from "./broker.js";

/** One tab. `requests` and `complaints` gather what the page fetches, and its errors. */
class Tab {
  requests = [];
  complaints = [];
  #browser;
  #session;
  #lastId = 0;
  #calls = new Map();

  static async open(t, url) {
    const profile = await mkdtemp(join(tmpdir(), "corelay-browser-"));
    const flags = [
      ...["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"],
      ...["--disable-component-update", "--disable-sync", "--no-proxy-server", "--disable-dev-shm-usage"],
      `--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE ${HOST}`,
      "--remote-debugging-pipe",
      `--user-data-dir=${profile}`,
      ...(process.getuid?.() === 0 ? ["--no-sandbox"] : []),
    ];
    const stdio = ["ignore", "ignore", "ignore", "pipe", "pipe"];
    const tab = new Tab(spawn(process.env.CHROMIUM ?? "chromium", flags, { stdio, timeout: 90_000 }));
    const exited = once(tab.#browser, "exit");
    t.after(async () => {
      tab.#browser.kill();
      await exited;
      await rm(profile, { recursive: true, maxRetries: 10 });
    });
    const { targetId } = await tab.call("Target.createTarget", { url: "about:blank" });
    tab.#session = (await tab.call("Target.attachToTarget", { targetId, flatten: true })).sessionId;
    for (const domain of ["Network", "Runtime", "Log"]) await tab.call(`${domain}.enable`);
    await tab.call("Page.navigate", { url });
    return tab;
  }

  constructor(browser) {
    this.#browser = browser;
    let unfinished = "";
    browser.stdio[4].setEncoding("utf8").on("data", (text) => {
      const messages = (unfinished + text).split("\0");
      unfinished = messages.pop();
      for (const message of messages) this.#receive(JSON.parse(message));
    });
  }

  #receive({ id, result, error, method, params }) {
    this.#calls.get(id)?.(result, error);
    if (method === "Network.requestWillBeSent") this.requests.push(params.request.url);
    if (method === "Runtime.exceptionThrown") this.complaints.push(params.exceptionDetails);
    if (method === "Log.entryAdded" && params.entry.level === "error") this.complaints.push(params.entry);
  }

  call(method, params = {}) {
    const id = ++this.#lastId;
    this.#browser.stdio[3].write(`${JSON.stringify({ id, method, params, sessionId: this.#session })}\0`);
    return new Promise((resolve, reject) => {
      this.#calls.set(id, (result, error) => (error ? reject(new Error(error.message)) : resolve(result)));
    });
  }

  /** Runs the function in the page. */
  async run(action, ...values) {
    const expression = `(${action})(...${JSON.stringify(values)})`;
    return (await this.call("Runtime.evaluate", { expression, returnByValue: true })).result.value;
  }

  /** Each row as an object, keyed by the columns' titles. */
  async table(id) {
    const read = (id) => [...document.getElementById(id).rows].map((row) => [...row.cells].map((it) => it.innerText));
    const [titles, ...rows] = (await this.run(read, id)) ?? [];
    return rows.map((cells) => Object.fromEntries(cells.map((text, column) => [titles[column], text])));
  }

  choose(id, value) {
    const set = (id, value) => Object.assign(document.getElementById(id), { value }).dispatchEvent(new Event("change"));
    return this.run(set, id, value);
  }
}

test("the front page follows the load of each shard, outlives a restart, and fetches nothing else", async (t) => {
  const folder = await mkdtemp(join(tmpdir(), "corelay-"));
  t.after(() => rm(folder, { recursive: true }));
  const [config, address] = [join(folder, "server.conf"), `${HOST}:${await reservePort()}`];
  await writeFile(config, `http: "${address}", http_base_path: "/a<b>'c"`);
  const broker = await Broker.start(t, { flags: ["-c", config, "--shards", "2"] });
  const client = await broker.connect({ reconnectTimeWait: 50, maxReconnectAttempts: -1 });
  client.subscribe("a", { callback: () => {} });

  const tab = await Tab.open(t, `http://${address}/a<b>'c/`);
  await eventually("the page lists the shards", async () => (await tab.table("shards")).length > 0);
  const idle = (await tab.table("shards")).map((row) => [row.Shard, row["In/s"], row.p99]);
  assert.deepEqual(idle, [["0", "0", "–"], ["1", "0", "–"], ["all", "0", "–"]]);

  await tab.choose("window", "1");
  const traffic = setInterval(() => client.publish("a", "hello"), 10);
  t.after(() => clearInterval(traffic));
  const showsTraffic = async () => parseFloat((await tab.table("shards"))[2]["In/s"]) > 0;
  await eventually("the page shows the traffic", async () => (await tab.table("shards"))[2].p99 !== "–");
  const shards = (await tab.table("shards")).slice(0, 2);
  const [busy, quiet] = shards[0]["In/s"] === "0" ? shards.reverse() : shards;
  assert.match(`${busy.p50}|${busy.p99}|${busy.Load}`, /^([\d.]+ [nµm]?s\|){2}[\d.]+%$/);
  assert.deepEqual([quiet["In/s"], quiet.p99], ["0", "–"]);

  const stages = async () => (await tab.table("stages")).filter((row) => row.p50 !== "–").map((row) => row.Stage);
  assert.deepEqual((await stages()).slice(-4), ["parse", "route", "output", "send"]);
  assert.equal((await tab.table("messages"))[0].From, `cid ${client.info.client_id}, shard ${busy.Shard}`);
  await tab.choose("scope", quiet.Shard);
  assert.deepEqual(await stages(), []);
  assert.deepEqual(tab.complaints, []);

  const links = await tab.run(() => [...document.links].map((link) => link.href));
  assert.ok(links.some((link) => link.endsWith("/latencyz/trace")));
  for (const link of links) assert.equal((await fetch(link)).status, 200, link);

  clearInterval(traffic);
  await broker.restart();
  await eventually("the page shows the new broker", async () => !(await showsTraffic()));
  assert.deepEqual(tab.requests.filter((url) => !url.startsWith(`http://${address}/`) && url !== "data:,"), []);
});
