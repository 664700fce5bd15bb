"""Advisories, the API audit and ack samples."""

import json
import time

from jetstream_helpers import MS, SECOND, Stream, backlog, error, listen, nanos, ok, payload, pick, receive, stream

ADVISORY = "$JS.EVENT.ADVISORY"
TYPE = "io.nats.jetstream.advisory.v1."


def test_a_streams_life_is_announced_once_per_change(js):
    listener = listen(js, f"{ADVISORY}.STREAM.>")
    s = stream(js)
    ok(s.create(subjects=["s.>"]))
    assert error(s.update(storage="memory"))
    ok(s.update(max_msgs=5))
    ok(s.api("DELETE"))
    events = receive(listener, None, 3)
    assert [(msg.subject, *pick(msg.json(), "type", "stream", "action")) for msg in events] == [
        (f"{ADVISORY}.STREAM.{event}.S", TYPE + "stream_action", "S", action)
        for event, action in [("CREATED", "create"), ("UPDATED", "modify"), ("DELETED", "delete")]
    ]
    assert len({msg.json()["id"] for msg in events}) == 3
    assert all(abs(nanos(msg.json()["timestamp"]) - time.time_ns()) < 60 * SECOND for msg in events)


def test_a_consumers_creation_and_expiry_are_announced_but_not_its_updates(js):
    listener = listen(js, f"{ADVISORY}.CONSUMER.>")
    _, consumer = backlog(js, 0, deliver_subject="out")
    ok(consumer.update(inactive_threshold=100 * MS))
    for event, action in [("CREATED", "create"), ("DELETED", "delete")]:
        msg = listener.next()
        assert msg.subject == f"{ADVISORY}.CONSUMER.{event}.S.C"
        assert pick(msg.json(), "type", "stream", "consumer", "action") == (TYPE + "consumer_action", "S", "C", action)


def test_a_nak_is_announced_with_the_numbers_of_its_delivery(js):
    listener = listen(js, f"{ADVISORY}.CONSUMER.MSG_NAKED.S.C")
    _, consumer = backlog(js, 2, deliver_policy="last")
    for deliveries, body in [(1, "-NAK"), (2, "-NAK 1h")]:
        consumer.ack(consumer.one(), body=body)
        event = pick(listener.next().json(), "type", "stream_seq", "consumer_seq", "deliveries")
        assert event == (TYPE + "nak", 2, deliveries, deliveries)


def test_the_reason_for_a_term_is_optional_and_stays_text(js):
    listener = listen(js, f"{ADVISORY}.CONSUMER.MSG_TERMINATED.S.C")
    _, consumer = backlog(js, 2)
    for body, reason in [("+TERM", None), ('+TERM  "bad"\\\n,é ', '"bad"\\\n,é')]:
        consumer.ack(consumer.one(), body=body)
        assert listener.next().json().get("reason") == reason


def test_a_pull_consumer_gives_up_on_time_even_with_no_request_waiting(js):
    listener = listen(js, f"{ADVISORY}.CONSUMER.MAX_DELIVERIES.S.C")
    _, consumer = backlog(js, 1, max_deliver=1, ack_wait=100 * MS)
    consumer.one()
    assert pick(listener.next().json(), "stream_seq", "deliveries") == (1, 1)
    assert consumer.info("num_ack_pending") == 0


def test_a_stream_can_collect_advisories_as_a_dead_letter_queue(js):
    dead = stream(js, "DEAD", subjects=[f"{ADVISORY}.CONSUMER.MSG_TERMINATED.>"])
    s, consumer = backlog(js, 1)
    consumer.ack(consumer.one(), body="+TERM")
    notice = dead.consumer().one().json()
    assert payload(s.get(notice["stream_seq"])) == b"1"


def test_the_audit_records_requests_and_refusals_but_not_reads_of_messages(js):
    s, consumer = backlog(js, 1)
    ok(s.api("INFO"))
    listener = listen(js, f"{ADVISORY}.API")
    s.get(1)
    consumer.one()
    refusal = s.api("UPDATE", {"name": "S", "storage": "memory"})
    while (audit := listener.next().json())["subject"] != "$JS.API.STREAM.UPDATE.S":
        assert "MSG" not in audit["subject"]
    assert pick(audit, "type", "server") == (TYPE + "api_audit", s.client.info["server_name"])
    assert (json.loads(audit["request"])["storage"], json.loads(audit["response"])) == ("memory", refusal)
    assert audit["client"]["acc"] == "$G"


def test_sampling_reports_each_first_ack_with_the_time_it_took(js):
    listener = listen(js, "$JS.EVENT.METRIC.CONSUMER.ACK.S.C")
    _, consumer = backlog(js, 4)
    unsampled, terminated, first, second = consumer.take(4)
    consumer.ack(unsampled)
    ok(consumer.update(sample_freq="100%"))
    consumer.ack(terminated, body="+TERM")
    time.sleep(0.05)
    consumer.ack(first, first, second)
    for seq in (3, 4):
        sample = listener.next().json()
        assert pick(sample, "type", "stream", "consumer") == ("io.nats.jetstream.metric.v1.consumer_ack", "S", "C")
        assert pick(sample, "stream_seq", "consumer_seq", "deliveries") == (seq, seq, 1)
        assert 50 * MS <= sample["ack_time"] < 60 * SECOND


def test_a_client_cannot_put_another_name_in_the_audit_advisory(start):
    server = start(config="authorization { user: shop, password: secret }", jetstream=True)
    client = server.client(user="shop", **{"pass": "secret"})
    ok(Stream(client).create())
    audit = client.sub("$JS.EVENT.ADVISORY.API")
    for subject in ("$JS.API.INFO", "$JS.API.STREAM.INFO.S"):
        ok(client.request(subject, headers={"Nats-Request-Info": json.dumps({"user": "boss"})}).json())
        while (advisory := client.next(audit).json())["subject"] != subject:
            pass
        assert advisory["client"]["user"] == "shop"
