// nats.js in a page in headless Chromium, which CHROMIUM names or the PATH has.

import assert from "node:assert/strict";
import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdtemp, rm, writeFile } from "node:fs/promises";
import http from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { json } from "node:stream/consumers";
import { test } from "node:test";

import { build } from "esbuild";

import { Broker, HOST, reservePort } from "./broker.js";

/** Serves the page, which sets the cookie that logs it in. `outcomes` is what the page reports. */
async function servePage(t) {
  const entryPoints = [join(import.meta.dirname, "browser-page.js")];
  const bundle = await build({ entryPoints, bundle: true, write: false, external: ["crypto"] });
  let report;
  const outcomes = new Promise((resolve) => (report = resolve));
  const server = http.createServer(async (request, response) => {
    if (request.url === "/outcomes") report(await json(request));
    if (request.url === "/page.js") return response.end(bundle.outputFiles[0].contents);
    response.writeHead(200, { "Content-Type": "text/html", "Set-Cookie": "session=s3cret; HttpOnly" });
    response.end('<!doctype html><title>corelay</title><script src="/page.js"></script>');
  });
  await once(server.listen(0, HOST), "listening");
  t.after(() => server.close().closeAllConnections());
  return { origin: `http://${HOST}:${server.address().port}`, outcomes };
}

/** A broker with two services behind its WebSocket port. Returns that port's address. */
async function startBroker(t, folder, settings) {
  const address = `${HOST}:${await reservePort()}`;
  const config = join(folder, `${address}.conf`);
  const login = 'token_cookie: "session", authorization { token: "s3cret", timeout: 15 }';
  await writeFile(config, `websocket { listen: "${address}", ${login}, ${settings} }`);
  const backend = await (await Broker.start(t, { flags: ["-c", config] })).connect();
  backend.subscribe("echo", { callback: (_, message) => message.respond(message.data) });
  backend.subscribe("greet", {
    callback: (_, message) => message.respond(`${message.string()}, ${message.headers.get("From")}`),
  });
  await backend.flush();
  return address;
}

async function visit(url, folder, outcomes) {
  const flags = [
    ...["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"],
    ...["--disable-component-update", "--disable-sync", "--no-proxy-server", "--disable-dev-shm-usage"],
    `--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE ${HOST}`,
    // The broker's certificate is self-signed.
    "--ignore-certificate-errors",
    `--user-data-dir=${join(folder, "profile")}`,
    ...(process.getuid?.() === 0 ? ["--no-sandbox"] : []),
  ];
  const browser = spawn(process.env.CHROMIUM ?? "chromium", [...flags, url], { stdio: "ignore", timeout: 90_000 });
  const exited = once(browser, "exit");
  try {
    return await Promise.race([outcomes, exited.then(() => "the browser ended first")]);
  } finally {
    browser.kill();
    await exited;
  }
}

test("a page logs in by cookie and exchanges messages, unless its origin is not allowed", async (t) => {
  const folder = await mkdtemp(join(tmpdir(), "corelay-browser-"));
  t.after(() => rm(folder, { recursive: true, maxRetries: 10 }));
  const selfSigned = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout key -out cert";
  execFileSync("openssl", selfSigned.split(" "), { cwd: folder, stdio: "ignore" });
  const tls = `tls { cert_file: "${folder}/cert", key_file: "${folder}/key" }`;

  const { origin, outcomes } = await servePage(t);
  const urls = new URLSearchParams({
    plain: `ws://${await startBroker(t, folder, `no_tls: true, allowed_origins: ["${origin}"]`)}`,
    compressedAndSecure: `wss://${await startBroker(t, folder, `compression: true, ${tls}`)}`,
    foreign: `ws://${await startBroker(t, folder, "no_tls: true, same_origin: true")}`,
  });

  const success = { greeting: "hello, browser", isWhole: true, inOrder: 2000 };
  assert.deepEqual(await visit(`${origin}/?${urls}`, folder, outcomes), {
    plain: success,
    compressedAndSecure: success,
    foreign: "refused",
  });
});
