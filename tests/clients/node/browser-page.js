// Runs in the browser: talks to the broker with nats.js, and posts what it saw to the page's own server.

import { headers, wsconnect } from "@nats-io/nats-core";

async function converse(url) {
  // To a browser another scheme is another site, which does not get this page's cookie.
  const login = url.startsWith("wss:") ? { token: "s3cret" } : {};
  const client = await wsconnect({ servers: url, reconnect: false, ...login });
  const asked = headers();
  asked.set("From", "browser");
  const greeting = await client.request("greet", "hello", { headers: asked, timeout: 15_000 });

  const large = Uint8Array.from({ length: 500_000 }, (_, index) => (index * index) % 251);
  const echo = (await client.request("echo", large, { timeout: 15_000 })).data;

  const numbers = client.subscribe("numbers", { max: 2000 });
  for (let number = 0; number < 2000; number++) client.publish("numbers", String(number));
  let inOrder = 0;
  for await (const message of numbers) inOrder += message.string() === String(inOrder) ? 1 : 0;

  await client.drain();
  const isWhole = echo.length === large.length && echo.every((byte, index) => byte === large[index]);
  return { greeting: greeting.string(), isWhole, inOrder };
}

async function main() {
  const outcomes = {};
  for (const [name, url] of new URLSearchParams(location.search)) {
    outcomes[name] = await converse(url).catch(() => "refused");
  }
  await fetch("/outcomes", { method: "POST", body: JSON.stringify(outcomes) });
}

main();
