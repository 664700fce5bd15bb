"""Rules and timers that must still hold after a restart."""

import signal
import time

from jetstream_helpers import MS, SECOND, Stream, backlog, both_signals, error, numbering, ok, restart, settle, stream
from wire import eventually


def test_evicted_messages_stay_gone_when_the_limit_was_lifted_since(js):
    s = stream(js, max_msgs=4, max_msgs_per_subject=2)
    s.fill("s.a", "s.b", "s.c", "s.c", "s.c", "s.d")
    ok(s.update(max_msgs=-1, max_msgs_per_subject=-1))
    restart(js, signal.SIGINT, s)
    assert s.stored() == [2, 4, 5, 6]


@both_signals
def test_limits_guards_and_subject_counts_carry_on(js, how):
    s = stream(js, max_msgs_per_subject=2, allow_direct=True)
    s.fill("s.a", "s.b", "s.a")
    ok(s.publish_id("s.c", "last"))
    restart(js, how, s)
    guards = {"Nats-Expected-Last-Subject-Sequence": "3", "Nats-Expected-Last-Msg-Id": "last"}
    assert s.publish("s.a", "new", guards) == {"stream": "S", "seq": 5}
    assert s.info(subjects_filter=">")["state"]["subjects"] == {"s.a": 2, "s.b": 1, "s.c": 1}
    assert (s.stored(), s.direct(last_by_subj="s.a").data) == ([2, 3, 4, 5], b"new")
    assert error(Stream(s.client, "T").create(subjects=["s.a"])) == (400, 10065)


@both_signals
def test_empty_streams_keep_their_numbering(js, how):
    unused, purged, unwanted = stream(js), stream(js, "P"), stream(js, "I", retention="interest")
    purged.fill("p.a", "p.a")
    ok(purged.purge())
    unwanted.fill("i.a", "i.a")
    restart(js, how, unused, purged, unwanted)
    assert [s.span() for s in (unused, purged, unwanted)] == [(0, 0, 0), (0, 3, 2), (0, 3, 2)]


@both_signals
def test_a_stream_made_again_under_the_same_name_inherits_nothing(js, how):
    s, _ = backlog(js, 3)
    ok(s.api("DELETE"))
    ok(s.create(subjects=["new"]))
    s.fill("new")
    restart(js, how, s)
    assert (s.span(), s.get(1)["subject"], s.consumer_names()) == ((1, 1, 1), "new", [])


def test_messages_and_ids_age_while_the_broker_is_down(js):
    s = stream(js, max_age=600 * MS)
    ok(s.publish_id("s.a", "one"))
    js.stop()
    time.sleep(0.7)
    js.start()
    s.client = js.client()
    assert s.span() == (0, 2, 1)
    assert s.publish_id("s.a", "one") == {"stream": "S", "seq": 2}


@both_signals
def test_a_consumer_keeps_its_start_and_its_updated_settings(js, how):
    s, consumer = backlog(js, 2, deliver_policy="new")
    ok(consumer.update(filter_subject="s.b", description="updated"))
    s.fill("s.a", "s.b")
    before = consumer.info("config", "created", "num_pending")
    settle(how)
    restart(js, how, consumer)
    assert consumer.info("config", "created", "num_pending") == before
    assert numbering(consumer.one()) == (1, 4, 1)


def test_an_ack_subject_from_before_the_restart_still_works(js):
    s = stream(js, retention="interest")
    first, second = s.consumer("FIRST"), s.consumer("SECOND")
    s.fill("s.a", "s.a")
    first.ack(first.take(2)[1])
    held = second.take(2)
    restart(js, signal.SIGINT, s, second)
    second.ack(*held)
    assert (s.stored(), second.position("ack_floor")) == ([1], (2, 2))


def test_a_restart_neither_cuts_a_nak_delay_short_nor_revives_settled_messages(js):
    _, consumer = backlog(js, 4, max_deliver=2, ack_wait=500 * MS)
    delayed, terminated, exhausted = consumer.take(3)
    consumer.ack(delayed, body="-NAK 1h")
    consumer.ack(terminated, body="+TERM")
    consumer.ack(exhausted, body="-NAK")
    consumer.ack(consumer.one(), body="-NAK")
    consumer.ack(consumer.one())
    restart(js, signal.SIGINT, consumer)
    assert (consumer.available(700), consumer.info("num_ack_pending")) == ([], 1)


def test_an_ephemeral_consumer_survives_a_restart_and_then_expires_if_nobody_returns(js):
    s = stream(js)
    s.fill("s.a", "s.a")
    consumer = s.ephemeral(inactive_threshold=60 * SECOND)
    consumer.one()
    s.push("ABANDONED", inactive_threshold=300 * MS)
    restart(js, signal.SIGINT, s, consumer)
    assert numbering(consumer.one()) == (1, 2, 2)
    eventually(lambda: s.consumer_names() == [consumer.name])
