// A process of the binary that SERVER_BIN names, which ends with its test.

import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, rm } from "node:fs/promises";
import net from "node:net";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { setTimeout as sleep } from "node:timers/promises";

import { connect } from "@nats-io/transport-node";

export const HOST = "127.0.0.1";

/** Only a failing test waits this long. */
export const PATIENCE_MS = 20_000;

export async function eventually(what, holds) {
  const deadline = Date.now() + PATIENCE_MS;
  while (!(await holds())) {
    assert.ok(Date.now() < deadline, `timed out waiting until ${what}`);
    await sleep(10);
  }
}

/** Leaves a port in TIME_WAIT, where the kernel gives it to nobody else but a listener may bind it. */
export async function reservePort() {
  const listener = net.createServer((accepted) => accepted.destroy()).listen(0, HOST);
  await once(listener, "listening");
  const { port } = listener.address();
  await once(net.connect(port, HOST).resume(), "close");
  await once(listener.close(), "close");
  return port;
}

export class Broker {
  #port;
  #flags;
  #store;
  #process;
  #exited;
  #log = "";
  #clients = [];

  static async start(t, { jetstream = false, flags = [] } = {}) {
    const broker = new Broker();
    broker.#flags = flags;
    broker.#port = await reservePort();
    if (jetstream) broker.#store = await mkdtemp(join(tmpdir(), "corelay-"));
    t.after(async () => {
      await Promise.all(broker.#clients.map((client) => client.close()));
      await broker.kill();
      if (jetstream) await rm(broker.#store, { recursive: true });
    });
    await broker.#start();
    return broker;
  }

  /** Kills the broker with SIGKILL, and starts it again. */
  async restart() {
    await this.kill();
    await this.#start();
  }

  async connect(options = {}) {
    const client = await connect({ servers: `${HOST}:${this.#port}`, ...options });
    this.#clients.push(client);
    return client;
  }

  async #start() {
    assert.ok(process.env.SERVER_BIN, "set SERVER_BIN to the broker's binary");
    const storeFlags = this.#store ? ["-js", "-sd", this.#store] : [];
    const flags = ["-a", HOST, "-p", String(this.#port), ...storeFlags, ...this.#flags];
    this.#process = spawn(process.env.SERVER_BIN, flags, {
      env: { CORELAY_SHARDS: "4", ...process.env },
      stdio: ["ignore", "ignore", "pipe"],
    });
    this.#exited = once(this.#process, "close");
    this.#process.stderr.on("data", (text) => (this.#log += text));
    await eventually("the broker listens", () => this.#listening());
  }

  async #listening() {
    assert.equal(this.#process.exitCode, null, `the broker exited:\n${this.#log}`);
    const probe = net.connect(this.#port, HOST);
    try {
      await once(probe, "connect");
      return true;
    } catch {
      return false;
    } finally {
      probe.destroy();
    }
  }

  async kill() {
    this.#process?.kill("SIGKILL");
    await this.#exited;
  }
}
