"""Publishes that get no ack, carry odd headers or meet several guards at once."""

import random

from jetstream_helpers import bodies, both_storages, error, listen, ok, payload, pick, receive, stream
from wire import eventually

LAST = "Nats-Expected-Last-Sequence"
LAST_FOR_SUBJECT = "Nats-Expected-Last-Subject-Sequence"


def test_a_no_ack_stream_stores_requests_and_leaves_answering_to_the_service(js):
    s, service = stream(js, no_ack=True, max_msg_size=10), listen(js, "s.>")
    inbox, sid = s.client.inbox()
    for body in ["far too long to store", "question"]:
        s.client.pub("s.a", body, inbox)
        service.pub(service.next().reply, "answer")
    eventually(lambda: s.state("messages") == 1)
    assert bodies(s.client.drain(sid)) == ["answer"] * 2


def test_a_no_ack_stream_counts_as_a_responder(js):
    s = stream(js, no_ack=True)
    inbox, sid = s.client.inbox()
    s.client.pub("s.a", "x", inbox)
    eventually(lambda: s.state("messages") == 1)
    assert s.client.drain(sid, 0.1) == []
    ok(s.update(no_ack=False))
    assert s.publish("s.a")["seq"] == 2


def test_publishes_without_a_reply_are_still_deduplicated_and_guarded(js):
    s = stream(js)
    for headers in [{"Nats-Msg-Id": "one"}, {"Nats-Msg-Id": "one"}, {LAST: "9"}, {LAST: "1"}]:
        s.client.pub("s.a", "x", headers=headers)
    assert s.publish("s.a")["seq"] == 3


@both_storages
def test_pipelined_acks_duplicates_and_refusals_come_back_in_order(js, storage):
    s = stream(js, storage=storage)
    inbox, sid = s.client.inbox()
    for seq in range(1, 31):
        for headers in [{"Nats-Msg-Id": str(seq), LAST: str(seq - 1)}, {"Nats-Msg-Id": str(seq)}, {LAST: "999"}]:
            s.client.pub("s.a", "x", inbox, headers)
    acks = [pick(ack.json(), "seq", "duplicate") for ack in receive(s.client, sid, 90)]
    assert acks == [ack for seq in range(1, 31) for ack in [(seq, None), (seq, True), (0, None)]]


def test_subscribers_hear_duplicates_and_refused_publishes_too(js):
    s, listener = stream(js), listen(js, "s.a")
    for headers in [{"Nats-Msg-Id": "one"}, {"Nats-Msg-Id": "one"}, {LAST: "9"}]:
        s.publish("s.a", "x", headers)
    s.client.flush()
    assert (len(listener.take()), s.state("messages")) == (3, 1)


def test_sequence_guards_come_before_deduplication_and_the_id_guard_after(js):
    s = stream(js)
    ok(s.publish_id("s.a", "one"))
    assert error(s.publish("s.a", "x", {"Nats-Msg-Id": "one", LAST: "0"})) == (400, 10071)
    assert s.publish("s.a", "x", {"Nats-Msg-Id": "one", "Nats-Expected-Last-Msg-Id": "other"})["duplicate"] is True


def test_a_full_stream_still_recognises_a_duplicate_and_forgets_a_refused_id(js):
    s = stream(js, max_msgs=1, discard="new")
    ok(s.publish_id("s.a", "one"))
    assert s.publish_id("s.a", "one")["duplicate"] is True
    assert error(s.publish_id("s.a", "two")) == (503, 10077)
    ok(s.purge())
    assert s.publish_id("s.a", "two") == {"stream": "S", "seq": 2}


def test_a_deleted_streams_ids_go_with_it(js):
    s = stream(js)
    ok(s.publish_id("s.a", "one"))
    ok(s.api("DELETE"))
    assert stream(js).publish_id("s.a", "one") == {"stream": "S", "seq": 1}


@both_storages
def test_the_subject_guard_sees_removals_and_the_stream_guard_does_not(js, storage):
    s = stream(js, storage=storage)
    s.fill("s.key", "s.key")
    ok(s.remove(2))
    assert s.publish("s.key", "x", {LAST_FOR_SUBJECT: "2"})["error"]["description"] == "wrong last sequence: 1"
    ok(s.purge())
    assert s.publish("s.key", "x", {LAST_FOR_SUBJECT: "0", LAST: "2"})["seq"] == 3


def test_a_guard_that_is_unreadable_or_incomplete_refuses(js):
    s = stream(js)
    s.fill("s.a")
    for name in [LAST, LAST_FOR_SUBJECT]:
        assert error(s.publish("s.a", "x", {name: "one"})) == (400, 10071)
    assert error(s.publish("s.a", "x", {f"{LAST_FOR_SUBJECT}-Subject": "s.*"})) == (400, 10193)


def test_headers_that_ask_for_a_feature_the_stream_lacks_are_refused(js):
    s = stream(js)
    for headers, refusal in [
        ({"Nats-Rollup": "sub"}, (500, 10111)),
        ({"Nats-TTL": "5s"}, (400, 10166)),
        ({"Nats-Incr": "+1"}, (400, 10168)),
        ({"Nats-Batch-Id": "b", "Nats-Batch-Sequence": "1"}, (400, 10174)),
        ({"Nats-Schedule": "@at 2200-01-01T00:00:00Z", "Nats-Schedule-Target": "s.b"}, (400, 10188)),
    ]:
        assert error(s.publish("s.a", "", headers)) == refusal, headers
    assert s.span() == (0, 0, 0)


@both_storages
def test_headers_are_stored_byte_for_byte_up_to_64_kib(js, storage):
    s = stream(js, storage=storage)
    block = b"NATS/1.0\r\nb:2\r\nA:  1\r\nb: 3\r\nNats-Msg-Id:tight\r\nNats-Expected-Stream: S\r\n\r\n"
    s.client.send(b"HPUB s.a %d %d\r\n%s\r\n" % (len(block), len(block), block))
    assert s.publish_id("s.a", "tight") == {"stream": "S", "seq": 1, "duplicate": True}
    assert s.consumer().one().raw_headers == block
    assert error(s.publish("s.a", "", {"K": "v" * 65536})) == (400, 10097)


def test_a_stored_message_cannot_pose_as_a_status(js):
    s = stream(js)
    block = b"NATS/1.0 404 No Messages\r\nK: v\r\n\r\n"
    s.client.send(b"HPUB s.a %d %d\r\n%s\r\n" % (len(block), len(block), block))
    assert s.consumer().one().headers == {"K": "v"}


@both_storages
def test_a_message_of_max_payload_comes_back_whole_by_every_route(js, storage):
    s = stream(js, storage=storage, allow_direct=True)
    body = random.Random(1).randbytes(s.client.info["max_payload"])
    ok(s.publish("s.a", body))
    assert payload(s.get(1)) == s.direct(seq=1).data == s.consumer().one().data == body
