// The traffic that tests/capture/test_tcpdump.py captures. Usage: node exchange.js ADDRESS PASSWORD < LARGE_PAYLOAD

import assert from "node:assert/strict";
import { buffer } from "node:stream/consumers";

import { connect, headers } from "@nats-io/transport-node";

const [servers, pass] = process.argv.slice(2);
const large = await buffer(process.stdin);
const client = await connect({ servers, user: "ann", pass });
const subscription = client.subscribe("orders.*", { queue: "workers", max: 100 });
const lunch = headers();
lunch.set("LUNCH", "burger");
client.publish("orders.eu", "hello");
client.publish("orders.us", "", { headers: lunch });
client.publish("orders.big", large);
const messages = subscription[Symbol.asyncIterator]();
for (let count = 0; count < 3; count++) await messages.next();
await assert.rejects(client.request("nobody", "?", { timeout: 60_000 }), /no responders/);
await client.close();
