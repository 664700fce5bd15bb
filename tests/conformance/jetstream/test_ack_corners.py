"""Ack floors over gaps, and acknowledgements that are late, odd or meaningless."""

import time

import pytest

from jetstream_helpers import (
    MS,
    SECOND,
    Stopwatch,
    attempt,
    backlog,
    both_storages,
    meta,
    nanos,
    numbering,
    ok,
    receive,
    seqs,
    stream,
)


def test_a_consumer_that_starts_late_reports_the_sequence_before_its_start_as_delivered(js):
    s, consumer = backlog(js, 5, deliver_policy="new")
    assert (consumer.position("delivered"), consumer.info("num_pending")) == ((0, 5), 0)
    middle = s.consumer("MIDDLE", deliver_policy="by_start_sequence", opt_start_seq=3)
    assert (middle.position("delivered"), middle.info("num_pending")) == ((0, 2), 3)
    middle.ack(middle.one())
    assert middle.position("ack_floor") == (1, 3)


@both_storages
def test_the_floor_of_a_filtered_consumer_stops_just_below_its_oldest_unacknowledged_message(js, storage):
    s = stream(js, storage=storage)
    s.fill("s.a", "s.b", "s.b", "s.a", "s.b", "s.a")
    consumer = s.consumer(filter_subject="s.a")
    first, second, third = consumer.take(3)
    consumer.ack(third, first)
    assert consumer.position("ack_floor") == (1, 3)
    consumer.ack(second)
    assert consumer.position("ack_floor") == consumer.position("delivered") == (3, 6)


def test_a_redelivered_message_holds_the_floor_at_its_first_consumer_sequence(js):
    _, consumer = backlog(js, 3)
    first, second, third = consumer.take(3)
    consumer.ack(second, body="-NAK")
    again = consumer.one()
    consumer.ack(first, third)
    assert (consumer.position("ack_floor"), consumer.position("delivered")) == ((1, 1), (4, 3))
    consumer.ack(again)
    assert consumer.position("ack_floor") == (4, 3)


def test_info_dates_the_last_delivery_and_the_last_ack(js):
    _, consumer = backlog(js, 1)
    msg = consumer.one()
    assert "last_active" not in consumer.info("ack_floor")
    consumer.ack(msg)
    created, delivered, floor, now = consumer.info("created", "delivered", "ack_floor", "ts")
    times = [nanos(at) for at in (created, delivered["last_active"], floor["last_active"], now)]
    assert times == sorted(times)


def test_ack_all_never_lowers_the_floor_and_redelivers_only_what_is_above_it(js):
    _, consumer = backlog(js, 4, ack_policy="all", ack_wait=600 * MS)
    first, _, third, _ = consumer.take(4)
    consumer.ack(third, first)
    assert consumer.position("ack_floor") == (3, 3)
    assert attempt(consumer.one()) == (2, 4)


def test_with_ack_all_a_nak_returns_one_message_and_a_later_ack_settles_it(js):
    _, consumer = backlog(js, 4, ack_policy="all")
    first, second, third = consumer.take(3)
    consumer.ack(second, body="-NAK")
    assert attempt(consumer.one()) == (2, 2)
    consumer.ack(first, body="-NAK")
    consumer.ack(third)
    assert consumer.info("num_ack_pending", "num_redelivered") == (0, 0)
    assert attempt(consumer.one()) == (1, 4)


def test_with_ack_all_a_term_settles_earlier_messages_too(js):
    _, consumer = backlog(js, 3, ack_policy="all")
    consumer.ack(consumer.take(3)[1], body="+TERM")
    assert (consumer.position("ack_floor"), consumer.info("num_ack_pending")) == ((2, 2), 1)


def test_nobody_answers_an_ack_for_a_consumer_that_needs_none_or_is_gone(js):
    s, consumer = backlog(js, 1)
    unneeded, orphan = s.consumer("NONE", ack_policy="none").one(), consumer.one()
    ok(consumer.api("DELETE"))
    assert [s.client.request(msg.reply, "+ACK").status for msg in (unneeded, orphan)] == [(503, "")] * 2


def test_ok_is_an_ack_and_so_is_an_empty_body_behind_headers(js):
    s, consumer = backlog(js, 2)
    first, second = consumer.take(2)
    consumer.ack(first, body="+OK")
    assert s.client.request(second.reply, "", {"Trace": "1"}).data == b""
    assert consumer.position("ack_floor") == (2, 2)


def test_a_reply_that_is_no_kind_of_ack_settles_nothing(js):
    s, consumer = backlog(js, 2)
    first, second = consumer.take(2)
    s.client.pub(first.reply, '{"result": "done"}')
    consumer.ack(second)
    assert (consumer.position("ack_floor"), consumer.info("num_ack_pending")) == ((0, 0), 1)


@pytest.mark.parametrize("policy", ["explicit", "all"])
def test_an_ack_for_a_message_that_was_never_delivered_changes_nothing(js, policy):
    s, consumer = backlog(js, 3, ack_policy=policy)
    held = consumer.one()
    for numbers in ["1.3.3.0.0", "1.99.99.0.0", "1.0.0.0.0", "x.x.x.x.x"]:
        s.client.pub(f"$JS.ACK.S.C.{numbers}", "+ACK")
    consumer.ack(held, body="+WPI")
    assert (consumer.position("ack_floor"), consumer.info("num_ack_pending")) == ((0, 0), 1)
    assert seqs(consumer.take(2)) == [2, 3]


def test_a_nak_or_progress_after_the_ack_is_confirmed_but_revives_nothing(js):
    _, consumer = backlog(js, 3)
    _, second = consumer.take(2)
    for body in ["+ACK", "-NAK", "-NAK 1ms", "+WPI"]:
        consumer.ack(second, body=body)
    assert consumer.info("num_ack_pending") == 1
    assert seqs(consumer.available()) == [3]


def test_repeated_naks_make_one_redelivery_and_an_ack_cancels_it(js):
    _, consumer = backlog(js, 2)
    first, second = consumer.take(2)
    consumer.ack(first, first, second, body="-NAK")
    consumer.ack(second)
    assert [attempt(msg) for msg in consumer.available()] == [(2, 1)]


def test_a_delayed_nak_keeps_its_place_under_max_ack_pending_while_others_pass(js):
    _, consumer = backlog(js, 3, max_ack_pending=2)
    consumer.ack(consumer.one(), body="-NAK 1h")
    assert seqs(consumer.available()) == [2]
    assert consumer.info("num_ack_pending", "num_redelivered") == (2, 0)


def test_a_nak_delay_may_exceed_ack_wait_and_replaces_a_redelivery_that_is_due(js):
    _, consumer = backlog(js, 1, ack_wait=100 * MS)
    msg = consumer.one()
    time.sleep(0.2)
    watch = Stopwatch()
    consumer.ack(msg, body="-NAK 0.5s")
    assert attempt(consumer.one()) == (2, 1)
    assert watch.seconds >= 0.5


def test_a_nak_whose_delay_is_zero_or_unreadable_redelivers_at_once(js):
    _, consumer = backlog(js, 1)
    for body in ['-NAK {"delay": 0}', "-NAK soon", "-NAK {", "-NAK "]:
        consumer.ack(consumer.one(), body=body)
    assert attempt(consumer.one()) == (5, 1)


def test_backoff_does_not_delay_a_plain_nak(js):
    _, consumer = backlog(js, 1, backoff=[60 * SECOND, 120 * SECOND])
    for _ in range(2):
        consumer.ack(consumer.one(), body="-NAK")
    assert attempt(consumer.one()) == (3, 1)


def test_each_message_follows_its_own_step_of_the_backoff(js):
    s = stream(js)
    _, sid = s.push(backoff=[100 * MS, 60 * SECOND])
    for seq in (1, 2):
        s.fill("s.a")
        assert [attempt(msg) for msg in receive(s.client, sid, 2)] == [(1, seq), (2, seq)]
    assert s.client.drain(sid) == []


def test_time_without_a_pull_request_uses_up_no_deliveries(js):
    _, consumer = backlog(js, 2, ack_wait=50 * MS, max_deliver=2)
    consumer.one()
    time.sleep(0.3)
    again = consumer.one()
    assert (attempt(again), meta(again).pending) == ((2, 1), 1)


def test_nxt_takes_a_number_and_ends_with_the_statuses_of_a_pull_request(js):
    s, consumer = backlog(js, 3)
    inbox, sid = s.client.inbox()
    s.client.pub(consumer.one().reply, "+NXT 2", inbox)
    second, third = receive(s.client, sid, 2)
    assert s.client.request(third.reply, '+NXT {"batch":1,"no_wait":true}').status == (404, "No Messages")
    assert (seqs([second, third]), consumer.info("num_ack_pending")) == ([2, 3], 1)


def test_nxt_on_a_push_consumer_still_acknowledges(js):
    s = stream(js)
    consumer, sid = s.push()
    s.fill("s.a")
    assert s.client.request(s.client.next(sid).reply, "+NXT").status == (409, "Consumer is push based")
    assert consumer.position("ack_floor") == (1, 1)


@pytest.mark.parametrize("policy", ["explicit", "all"])
def test_an_exhausted_message_makes_room_under_max_ack_pending(js, policy):
    s = stream(js)
    s.fill("s.a", "s.a")
    _, sid = s.push(ack_policy=policy, max_deliver=2, max_ack_pending=1, ack_wait=100 * MS)
    assert [attempt(msg) for msg in receive(s.client, sid, 4)] == [(1, 1), (2, 1), (1, 2), (2, 2)]


def test_the_last_allowed_delivery_stays_pending_and_a_nak_then_gives_up(js):
    _, consumer = backlog(js, 2, max_deliver=1)
    last_chance = consumer.one()
    assert consumer.info("num_ack_pending") == 1
    consumer.ack(last_chance, body="-NAK")
    following = consumer.one()
    assert numbering(following) == (1, 2, 2)
    consumer.ack(following)
    assert (consumer.position("ack_floor"), consumer.info("num_ack_pending", "num_redelivered")) == ((2, 2), (0, 0))
