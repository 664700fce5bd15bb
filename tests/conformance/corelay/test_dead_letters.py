"""Messages that a consumer gives up go to `corelay.dead_letter_subject`, and stay until a stream has stored them."""

import json
import signal

from access_helpers import accounts, imported, imports
from jetstream_helpers import MS, Stream, error, listen, ok, payload, restart, seqs, stored_headers, stream
from wire import eventually

SUBJECT = "corelay.dead_letter_subject"
OWED = "num_dead_letters_owed"


def origin(letter):
    prefix = "Corelay-Dead-Letter-"
    return {name.removeprefix(prefix): it for name, it in stored_headers(letter).items() if name.startswith(prefix)}


def test_a_letter_has_the_message_and_its_story_and_none_of_its_orders(js):
    s = stream(js, retention="workqueue")
    dead = s.sibling("DEAD", subjects=["dead"])
    ok(dead.publish_id("dead", "job-1"))
    c = s.consumer(max_deliver=2, ack_wait=100 * MS, metadata={SUBJECT: "dead"})
    guards = {"Nats-Msg-Id": "job-1", "Nats-Expected-Stream": "S", "Nats-Expected-Last-Sequence": "0"}
    ok(s.publish("s.a", "first", guards | {"Own": "header"}))
    stored_at = s.get(1)["time"]
    c.ack(c.one(), body="+TERM no good\r\nNats-Rollup: all")
    ok(s.publish("s.b", "second"))
    assert seqs(c.take(2)) == [2, 2]
    eventually(lambda: s.stored() == [])
    _, first, second = dead.messages()
    assert (payload(first), payload(second), c.info(OWED, "num_redelivered")) == (b"first", b"second", (None, 0))
    assert origin(first) == {
        "Stream": "S",
        "Consumer": "C",
        "Subject": "s.a",
        "Sequence": "1",
        "Time": stored_at,
        "Deliveries": "1",
        "Reason": "terminated",
        "Detail": "no good  Nats-Rollup: all",
        "Hops": "1",
    }
    kept = {f"Corelay-Original-{name}": value for name, value in guards.items()} | {"Own": "header"}
    assert stored_headers(first).items() >= kept.items()
    assert (origin(second)["Reason"], origin(second)["Deliveries"]) == ("max_deliver", "2")


def test_what_nothing_stores_stays_and_is_sent_on_once_a_stream_takes_it(js):
    s = stream(js, retention="interest")
    c, other = s.consumer(metadata={SUBJECT: "dead"}), s.consumer("OTHER")
    watcher = listen(js, "dead")
    s.fill("s.a", "s.a", "s.a")
    c.ack(*c.take(2), body="+TERM")
    other.ack(*other.take(3))
    c.ack(c.one())
    assert [(msg.data, msg.reply) for msg in (watcher.next(), watcher.next())] == [(b"1", None), (b"2", None)]
    restart(js, signal.SIGKILL, s, c)
    assert (s.stored(), c.info(OWED, "num_ack_pending")) == ([1, 2], (2, 0))

    watcher = listen(js, "dead")
    dead = s.sibling("DEAD", subjects=["dead"], retention="interest", max_msgs=1, discard="new")
    for _ in range(2):
        watcher.pub(watcher.next().reply, json.dumps({"stream": "DEAD", "seq": 1}))
    watcher.flush()
    assert s.stored() == [1, 2]
    dead.consumer()
    eventually(lambda: s.stored() == [2])
    ok(dead.update(max_msgs=-1))
    eventually(lambda: s.stored() == [])
    assert [payload(letter) for letter in dead.messages()] == [b"1", b"2"]


def test_letters_that_lead_back_come_to_an_end(js):
    s = stream(js, retention="workqueue", storage="memory")
    for name, own, target in [("SELF", "s.self.*", "s.self.dead"), ("A", "s.a", "s.b"), ("B", "s.b", "s.a")]:
        s.push(name, filter_subject=own, max_deliver=1, ack_wait=MS, metadata={SUBJECT: target})
    s.fill("s.self.job", "s.a")
    eventually(lambda: s.state("messages", "last_seq") == (2, 11))
    assert sorted(origin(letter)["Hops"] for letter in s.messages()) == ["1", "8"]
    assert error(s.try_consumer("API", metadata={SUBJECT: "$JS.API.STREAM.PURGE.S"})) == (400, 10012)
    assert s.state("last_seq") == 11


def test_a_letter_follows_an_import_to_a_stream_and_never_to_the_api(start):
    purge = "$JS.API.STREAM.PURGE.DEAD"
    wanted = imports(imported("service", "B", "dead"), imported("service", "B", purge, "to: purge"))
    exports = f'exports: [{{service: dead}}, {{service: "{purge}"}}]'
    server = start(
        config=accounts(A="jetstream: enabled\n" + wanted, B="jetstream: enabled\n" + exports), jetstream=True
    )
    s, dead = (Stream(server.client(user=user, **{"pass": "pw"}), name) for user, name in [("a", "S"), ("b", "DEAD")])
    ok(s.create(subjects=["s"], retention="workqueue"))
    ok(dead.create(subjects=["dead"]))
    c = s.consumer(metadata={SUBJECT: "dead"})
    s.fill("s")
    c.ack(c.one(), body="+TERM")
    eventually(lambda: s.stored() == [])
    ok(c.update(metadata={SUBJECT: "purge"}))
    overheard = dead.client.sub(purge)
    dead.client.flush()
    ok(s.publish("s", "{}"))
    c.ack(c.one(), body="+TERM")
    dead.client.next(overheard)
    assert (dead.stored(), s.stored()) == ([1], [2])
