"""The flow control, options and advisories of snapshots and restores."""

import random

from jetstream_helpers import (
    SECOND,
    Consumer,
    Stream,
    attempt,
    both_storages,
    error,
    listen,
    ok,
    pick,
    restore,
    snapshot,
    stream,
)


def noise(size):
    return random.Random(size).randbytes(size)


def test_a_window_of_chunks_waits_for_acks_and_a_receiver_that_leaves_ends_the_snapshot(js):
    s = stream(js)
    ok(s.publish("s.a", noise(20_000)))
    events = listen(js, "$JS.EVENT.ADVISORY.STREAM.SNAPSHOT_COMPLETE.S")
    inbox, sid = s.client.inbox()
    ok(s.api("SNAPSHOT", {"deliver_subject": inbox, "chunk_size": 1, "window_size": 3500}))
    chunks = [s.client.next(sid) for _ in range(3)]
    assert [len(chunk.data) for chunk in chunks] == [1024] * 3 and s.client.drain(sid, 0.1) == []
    assert chunks[2].reply.startswith("$JS.SNAPSHOT.ACK.S.") and chunks[2].reply.endswith(".1024.3")
    s.client.pub(chunks[0].reply)
    assert s.client.next(sid).reply.endswith(".1024.4")
    assert s.publish("s.a")["seq"] == 2
    s.client.send(f"UNSUB {sid}\r\n")
    assert events.next().json()["error"] == "no interest"


@both_storages
def test_pending_messages_the_last_sequence_and_advisories(js, storage):
    s = stream(js, storage=storage)
    s.fill(*["s.a"] * 5)
    ok(s.remove(5))
    c = s.consumer(ack_wait=3600 * SECOND)
    first, second, third = c.take(3)
    c.ack(second)
    c.ack(first, body="-NAK")
    assert attempt(c.one()) == (2, 1)
    events = listen(js, "$JS.EVENT.ADVISORY.STREAM.*.S")
    taken, chunks = snapshot(s)
    ok(s.api("DELETE"))
    assert pick(ok(restore(s, taken, chunks))["state"], "messages", "last_seq", "consumer_count") == (4, 5, 1)
    c = Consumer(s.client)
    assert c.info("num_ack_pending", "num_redelivered", "num_pending") == (2, 1, 1)
    assert (c.position("delivered"), c.position("ack_floor")) == ((4, 3), (0, 0))
    c.ack(third, body="-NAK")
    assert attempt(c.one()) == (2, 3)
    assert s.publish("s.a")["seq"] == 6

    heard = {msg.subject.split(".")[-2]: msg.json() for msg in events.drain(quiet=0.1)}
    assert heard.keys() >= {"SNAPSHOT_CREATE", "SNAPSHOT_COMPLETE", "RESTORE_CREATE", "RESTORE_COMPLETE", "CREATED"}
    assert heard["SNAPSHOT_CREATE"]["type"] == "io.nats.jetstream.advisory.v1.snapshot_create"
    assert heard["SNAPSHOT_CREATE"]["state"]["messages"] == 4 and "error" not in heard["SNAPSHOT_COMPLETE"]
    assert pick(heard["RESTORE_COMPLETE"], "stream", "bytes") == ("S", sum(map(len, chunks)))


def test_requests_are_checked_and_an_empty_stream_can_come_back_under_another_name(js):
    s = stream(js)
    taken, chunks = snapshot(s)
    other = Stream(s.client, "T")
    assert error(s.api("SNAPSHOT")) == error(other.api("RESTORE")) == (400, 10003)
    assert error(s.api("SNAPSHOT", {"deliver_subject": "a.*"})) == (400, 10015)
    assert error(other.api("RESTORE", {"config": taken["config"]})) == (400, 10056)
    assert error(other.api("RESTORE", {"config": {"max_age": -1}})) == (500, 10052)
    taken["config"] |= {"name": "T", "subjects": ["t"]}
    assert error(restore(other, taken, [b"not an archive"])) == (500, 10062)
    ok(restore(other, taken, chunks))
    assert other.publish("t")["seq"] == 1
