// A cluster of three servers, through nats.js.

import { test } from "node:test";

import { Broker, eventually, HOST, reservePort } from "./broker.js";

async function startCluster(t, names) {
  const brokers = [];
  let seed;
  for (const name of names) {
    const listen = `nats://${HOST}:${await reservePort()}`;
    seed ??= listen;
    const flags = ["--name", name, "--cluster_name", "C", "--cluster", listen, "--routes", seed];
    brokers.push(await Broker.start(t, { flags }));
  }
  return brokers;
}

function answerWithSubject(client, subject) {
  client.subscribe(subject, { callback: (_, request) => void request.respond(subject) });
}

const answers = (client, subject) =>
  client.request(subject).then(
    (reply) => reply.string() === subject,
    () => false,
  );

test("a client finds the other servers and carries on when its own is killed", async (t) => {
  const brokers = await startCluster(t, ["north", "east", "south"]);
  const roamer = await brokers[0].connect({ maxReconnectAttempts: -1, reconnectTimeWait: 20 });
  const [east, south] = [await brokers[1].connect(), await brokers[2].connect()];
  answerWithSubject(roamer, "roamer");
  answerWithSubject(east, "east");
  answerWithSubject(south, "south");
  await eventually("the client knows all servers", () => roamer.info.connect_urls?.length === 3);
  await eventually("the other two have met", () => answers(east, "south"));

  await brokers[0].kill();
  await eventually("the client has moved", () => ["east", "south"].includes(roamer.info?.server_name));
  for (const [name, other] of Object.entries({ east, south })) {
    await eventually(`${name} answers the client`, () => answers(roamer, name));
    await eventually(`the client answers ${name}`, () => answers(other, "roamer"));
  }
});
