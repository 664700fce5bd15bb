"""What a change of settings, a restart or a consumer's end must leave alone."""

import signal
import time

import pytest

from jetstream_helpers import MS, SECOND, Stopwatch, both_signals, error, ok, restart, seqs, stream


def test_lowering_the_limit_of_a_subject_that_refuses_new_messages_removes_none(js):
    s = stream(js, discard="new", discard_new_per_subject=True, max_msgs_per_subject=5)
    s.fill(*["s.a"] * 5)
    ok(s.update(max_msgs_per_subject=2))
    assert "error" in s.publish("s.a")
    restart(js, signal.SIGKILL, s)
    assert s.stored() == [1, 2, 3, 4, 5]


def test_a_bucket_over_its_lowered_limit_keeps_its_keys_through_a_restart(js):
    s = stream(js, discard="new", max_msgs_per_subject=1)
    s.fill("s.a", "s.b", "s.c")
    ok(s.update(max_msgs=1))
    ok(s.publish("s.a", "replaced"))
    restart(js, signal.SIGKILL, s)
    assert s.stored() == [2, 3, 4]
    ok(s.update(discard="old"))
    assert s.stored() == [4]


def test_a_bucket_over_its_lowered_size_takes_only_what_does_not_grow_it(js):
    s = stream(js, discard="new", max_msgs_per_subject=1)
    for key in "abc":
        ok(s.publish(f"s.{key}", "x" * 500))
    ok(s.update(max_bytes=100))
    assert "error" in s.publish("s.a", "x" * 501) and "error" in s.publish("s.d", "")
    ok(s.publish("s.a", "", {"KV-Operation": "DEL"}))
    assert s.stored() == [2, 3, 4]


def test_an_interest_stream_keeps_nothing_for_a_consumer_that_will_skip_it(js):
    s = stream(js, retention="interest")
    worker = s.consumer()
    s.fill("s.a", "s.a")
    s.consumer("LATEST", deliver_policy="last_per_subject", filter_subject="s.>")
    for msg in worker.available():
        s.client.request(msg.reply, "+ACK")
    assert s.stored() == [2]


@both_signals
def test_the_backlog_of_a_consumer_in_memory_outlasts_updates_and_other_consumers(js, how):
    s = stream(js, retention="interest")
    s.consumer(mem_storage=True, filter_subject="s.a")
    s.consumer("OTHER", filter_subject="s.b")
    s.fill("s.a", "s.b", "s.a")
    restart(js, how, s)
    ok(s.update(description="changed"))
    ok(s.consumer("OTHER", filter_subject="s.b").api("DELETE"))
    ok(s.consumer("LATE", deliver_policy="new").api("DELETE"))
    restart(js, how, s)
    assert s.stored() == [1, 3]
    assert seqs(s.consumer(mem_storage=True, filter_subject="s.a").available()) == [1, 3]
    assert s.stored() == [1, 3]


def test_a_deleted_consumer_takes_what_only_it_needed_even_if_the_broker_is_killed_at_once(js):
    s = stream(js, retention="interest")
    s.consumer("OTHER", filter_subject="s.other")
    old = s.consumer(filter_subject="s.a")
    s.client.send("PUB s.a 1\r\nx\r\n" * 30_000)
    s.fill("s.other")
    ok(old.api("DELETE"))
    restart(js, signal.SIGKILL, s)
    assert s.span() == (1, 30_001, 30_001)


@pytest.mark.parametrize("restarts", [False, True], ids=["running", "restarted"])
def test_a_message_that_ran_out_of_deliveries_under_an_earlier_filter_is_forgotten_when_it_goes(js, restarts):
    s = stream(js)
    consumer = s.consumer(filter_subject="s.old", max_deliver=2, ack_wait=3600 * SECOND)
    s.fill("s.old", "s.old")
    for _ in range(2):
        s.client.request(consumer.one().reply, "-NAK")
    consumer.one()
    ok(consumer.update(filter_subject="s.new"))
    if restarts:
        restart(js, signal.SIGINT, s, consumer)
    assert consumer.info("num_ack_pending", "num_redelivered") == (1, 1)
    ok(s.remove(1))
    ok(s.remove(2))
    assert consumer.info("num_ack_pending", "num_redelivered") == (0, 0)


@pytest.mark.parametrize("restarts", [False, True], ids=["running", "restarted"])
def test_a_shorter_ack_wait_does_not_cut_a_naks_delay_short(js, restarts):
    s = stream(js)
    consumer = s.consumer(ack_wait=3600 * SECOND)
    s.fill("s.a")
    s.client.request(consumer.one().reply, f'-NAK {{"delay": {600 * SECOND}}}')
    if restarts:
        restart(js, signal.SIGKILL, s, consumer)
    ok(consumer.update(ack_wait=50 * MS))
    time.sleep(0.1)
    assert consumer.available(200) == []


def test_a_longer_ack_wait_does_not_stretch_a_naks_delay(js):
    s = stream(js)
    consumer = s.consumer(ack_wait=60 * SECOND)
    s.fill("s.a")
    reply, watch = consumer.one().reply, Stopwatch()
    s.client.request(reply, f'-NAK {{"delay": {500 * MS}}}')
    ok(consumer.update(ack_wait=3600 * SECOND))
    assert seqs([s.client.next(consumer.pull(batch=1), 15)]) == [1]
    assert watch.seconds >= 0.5


def test_a_client_cannot_double_the_limit_on_consumers_by_posing_as_a_copy_first(js):
    s = stream(js, max_consumers=1)
    s.consumer("POSER", sourcing=True)
    assert error(s.try_consumer("PLAIN")) == (400, 10026)


def test_pages_of_consumers_follow_each_other_while_consumers_come_and_go(js):
    s = stream(js, storage="memory")
    names = [f"C{number:03}" for number in range(300)]
    consumers = [s.consumer(name) for name in names]

    def page(offset):
        return [info["name"] for info in ok(s.client.api("CONSUMER.LIST.S", {"offset": offset}))["consumers"]]

    assert (page(0), page(256), page(10)) == (names[:256], names[256:], names[10:266])
    ok(consumers[0].api("DELETE"))
    assert page(266) == names[267:]
