"""What consumers do when messages are deleted, purged, evicted or aged out under them."""

import random

import pytest

from jetstream_helpers import (
    MS,
    attempt,
    backlog,
    both_storages,
    from_now,
    listen,
    meta,
    numbering,
    ok,
    pick,
    receive,
    seqs,
    stream,
)
from wire import eventually


@both_storages
def test_deleting_a_pending_message_terminates_it_and_makes_room(js, storage):
    s, advisories = stream(js, storage=storage), listen(js, "$JS.EVENT.ADVISORY.CONSUMER.MSG_TERMINATED.S.C")
    s.fill("s.a", "s.a")
    consumer, sid = s.push(max_ack_pending=1)
    (deleted,) = receive(s.client, sid, 1)
    ok(s.remove(1))
    assert seqs(receive(s.client, sid, 1)) == [2]
    assert pick(advisories.next().json(), "stream_seq", "consumer_seq", "deliveries") == (1, 1, 1)
    consumer.ack(deleted)
    assert (consumer.position("ack_floor"), consumer.info("num_ack_pending")) == ((1, 1), 1)


def test_a_message_deleted_while_it_awaits_redelivery_never_returns(js):
    s, consumer = backlog(js, 3)
    consumer.ack(*consumer.take(2), body="-NAK")
    ok(s.remove(1))
    assert [attempt(msg) for msg in consumer.available()] == [(2, 2), (1, 3)]


@pytest.mark.parametrize("limit", ["max_msgs", "max_msgs_per_subject"])
def test_eviction_settles_pending_messages_and_skips_undelivered_ones(js, limit):
    s = stream(js, **{limit: 2})
    consumer = s.consumer()
    s.fill("s.a")
    consumer.one()
    s.fill(*["s.a"] * 4)
    eventually(lambda: consumer.info("num_ack_pending", "num_pending") == (0, 2))
    assert [numbering(msg) for msg in consumer.take(2)] == [(1, 4, 2), (1, 5, 3)]


@both_storages
def test_max_age_clears_both_pending_counts(js, storage):
    s = stream(js, storage=storage)
    s.fill(*["s.a"] * 3)
    consumer = s.consumer()
    consumer.one()
    ok(s.update(max_age=200 * MS, duplicate_window=100 * MS))
    eventually(lambda: consumer.info("num_ack_pending", "num_pending") == (0, 0))
    assert s.span() == (0, 4, 3)


@both_storages
def test_a_purge_moves_a_consumer_to_the_end_and_drops_its_redeliveries(js, storage):
    s = stream(js, storage=storage)
    s.fill(*["s.a"] * 5)
    consumer = s.consumer()
    consumer.ack(consumer.take(2)[0], body="-NAK")
    ok(s.purge())
    assert consumer.position("delivered") == consumer.position("ack_floor") == (2, 5)
    s.fill("s.a")
    assert numbering(consumer.one()) == (1, 6, 3)


def test_a_partial_purge_keeps_the_pending_messages_above_it(js):
    s, consumer = backlog(js, 6)
    *_, fourth = consumer.take(4)
    ok(s.purge(seq=3))
    eventually(lambda: consumer.info("num_ack_pending", "num_pending") == (2, 2))
    assert consumer.position("ack_floor") == (2, 2)
    consumer.ack(fourth, body="-NAK")
    assert seqs(consumer.take(3)) == [4, 5, 6]


@both_storages
def test_a_filtered_purge_costs_each_consumer_only_the_purged_messages(js, storage):
    s = stream(js, storage=storage)
    s.fill("s.b", "s.a", "s.b", "s.a", "s.c")
    everything, only_a = s.consumer("ALL"), s.consumer("A", filter_subject="s.a")
    only_b, both = s.consumer("B", filter_subject="s.b"), s.consumer("AB", filter_subjects=["s.a", "s.b"])
    everything.take(2)
    ok(s.purge(filter="s.a"))
    eventually(lambda: everything.info("num_ack_pending", "num_pending") == (1, 2))
    assert [consumer.info("num_pending") for consumer in (only_a, only_b, both)] == [0, 2, 2]
    assert seqs(everything.take(2)) == [3, 5]
    assert seqs(only_b.take(2)) == seqs(both.take(2)) == [1, 3]


def test_a_purge_makes_room_under_max_ack_pending_for_the_next_message(js):
    s, consumer = backlog(js, 2, max_ack_pending=1)
    sid = consumer.pull(batch=2)
    assert seqs(receive(s.client, sid, 1)) == [1]
    ok(s.purge())
    s.fill("s.a")
    assert seqs(receive(s.client, sid, 1)) == [3]


@both_storages
def test_num_pending_agrees_with_the_stream_through_a_mix_of_changes(js, storage):
    s, rng = stream(js, storage=storage, max_msgs=20, max_msgs_per_subject=6), random.Random(4)
    subjects = ["s.a.x", "s.a.y", "s.b", "s.c"]
    readers = [
        (s.consumer("ALL", ack_policy="none"), subjects),
        (s.consumer("A", ack_policy="none", filter_subject="s.a.*"), subjects[:2]),
        (s.consumer("TWO", ack_policy="none", filter_subjects=["s.*.y", "s.b"]), subjects[1:3]),
    ]
    read_up_to = {}
    for step in range(12):
        s.fill(*rng.choices(subjects, k=7))
        ok(s.remove(rng.choice(s.stored())))
        if step % 4 == 3:
            ok(s.purge(filter=rng.choice(subjects), keep=1))
        stored = s.messages()
        for consumer, wanted in readers:
            owed = [m["seq"] for m in stored if m["subject"] in wanted and m["seq"] > read_up_to.get(consumer, 0)]
            eventually(lambda consumer=consumer, owed=owed: consumer.info("num_pending") == len(owed))
            if owed:
                delivery = meta(consumer.one())
                assert (delivery.stream_seq, delivery.pending) == (owed[0], len(owed) - 1)
                read_up_to[consumer] = owed[0]


def test_a_start_in_the_future_counts_nothing_before_it_as_pending(js):
    s, consumer = backlog(js, 1, deliver_policy="by_start_sequence", opt_start_seq=4)
    s.fill("s.a", "s.a")
    assert consumer.info("num_pending") == 0
    s.fill("s.a")
    assert seqs([consumer.one()]) == [4]


@both_storages
def test_last_per_subject_delivers_its_snapshot_and_then_every_later_message(js, storage):
    s = stream(js, storage=storage)
    s.fill("s.a", "s.b", "s.c", "s.a", "s.b", "s.c")
    consumer = s.consumer(deliver_policy="last_per_subject", filter_subjects=["s.a", "s.b"])
    s.fill("s.a", "s.c", "s.a")
    eventually(lambda: consumer.info("num_pending") == 4)
    assert seqs(consumer.take(4)) == [4, 5, 7, 9]


def test_last_per_subject_does_not_fall_back_when_a_latest_message_is_deleted(js):
    s = stream(js)
    s.fill("s.a", "s.b", "s.b", "s.c")
    consumer = s.consumer(deliver_policy="last_per_subject", filter_subject="s.>")
    ok(s.remove(3))
    eventually(lambda: consumer.info("num_pending") == 2)
    # Short requests, since nats-server pauses at the gap until the next one.
    assert seqs(consumer.available() + consumer.available()) == [1, 4]


@both_storages
def test_last_policies_with_nothing_to_match_wait_for_new_messages(js, storage):
    s = stream(js, storage=storage)
    s.fill("s.b", "s.b")
    consumers = [s.consumer(name, deliver_policy=name, filter_subject="s.a") for name in ["last", "last_per_subject"]]
    assert [consumer.info("num_pending") for consumer in consumers] == [0, 0]
    s.fill("s.a", "s.a")
    assert [seqs(consumer.take(2)) for consumer in consumers] == [[3, 4]] * 2


def test_deliver_last_with_several_filters_starts_at_the_newest_surviving_match_of_any(js):
    s = stream(js)
    s.fill("s.a", "s.b", "s.a", "s.c")
    ok(s.remove(3))
    assert seqs(s.consumer(deliver_policy="last", filter_subjects=["s.a", "s.b"]).available()) == [2]


def test_a_start_time_may_carry_an_offset_and_land_on_a_deleted_message(js):
    s = stream(js)
    s.fill(*["s.a"] * 3)
    at = s.get(2)["time"].replace("Z", "+00:00")
    ok(s.remove(2))
    assert seqs([s.consumer(deliver_policy="by_start_time", opt_start_time=at).one()]) == [3]
    # Now on a clock that is two hours ahead is two hours ago.
    early = s.consumer("EARLY", deliver_policy="by_start_time", opt_start_time=from_now(0).replace("Z", "+02:00"))
    assert seqs([early.one()]) == [1]
