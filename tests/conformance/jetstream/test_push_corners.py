"""Who counts as a push consumer's audience, and how its deliveries are paced."""

import time

from jetstream_helpers import (
    MS,
    Stopwatch,
    attempt,
    backlog,
    error,
    listen,
    meta,
    numbering,
    ok,
    ordered,
    receive,
    seqs,
    stream,
    until_status,
)
from wire import eventually


def test_a_wildcard_subscription_alone_does_not_start_delivery_but_overhears_it(js):
    s, consumer = backlog(js, 1, deliver_subject="out.x")
    bystander = listen(js, "out.*")
    assert (bystander.drain(quiet=0.1), consumer.info("push_bound")) == ([], None)
    assert seqs([s.client.next(s.client.sub("out.x")), bystander.next()]) == [1, 1]


def test_without_a_deliver_group_only_plain_subscribers_start_delivery(js):
    s, consumer = backlog(js, 1, deliver_subject="out")
    sid = s.client.sub("out", "workers")
    assert (s.client.drain(sid, 0.1), consumer.info("push_bound", "num_pending")) == ([], (None, 1))


def test_with_a_deliver_group_a_plain_subscriber_does_not_start_delivery(js):
    _, consumer = backlog(js, 1, deliver_subject="out", deliver_group="workers")
    assert (listen(js, "out").drain(quiet=0.1), consumer.info("push_bound", "num_pending")) == ([], (None, 1))


def test_every_plain_subscriber_gets_the_same_single_delivery(js):
    s, consumer = backlog(js, 0, deliver_subject="out")
    readers = [listen(js, "out") for _ in range(5)]
    s.fill("s.a")
    assert len({reader.next().reply for reader in readers}) == 1
    assert consumer.position("delivered") == (1, 1)


def test_a_deliver_group_across_connections_gets_each_message_once(js):
    s, consumer = backlog(js, 0, deliver_subject="out", deliver_group="workers")
    members = [js.client() for _ in range(4)]
    for member in members:
        member.sub("out", "workers")
    s.fill(*["s.a"] * 80)
    shares = [[] for _ in members]

    def collect():
        for share, member in zip(shares, members, strict=True):
            share += seqs(member.take())
        return sum(map(len, shares)) >= 80

    eventually(collect)
    assert sorted(seq for share in shares for seq in share) == list(range(1, 81))
    assert all(shares) and consumer.info("num_redelivered") == 0


def test_a_closed_connection_unbinds_and_its_unacknowledged_message_waits_for_the_next(js):
    s, consumer = backlog(js, 1, deliver_subject="out", ack_wait=400 * MS)
    first = listen(js, "out")
    assert attempt(first.next()) == (1, 1)
    first.close()
    eventually(lambda: not consumer.info("push_bound"))
    delivered = consumer.position("delivered")[0]
    time.sleep(0.9)
    assert attempt(s.client.next(s.client.sub("out"))) == (delivered + 1, 1)


def test_an_auto_unsubscribe_that_runs_out_unbinds_the_consumer(js):
    s, consumer = backlog(js, 0, deliver_subject="out")
    sid = s.client.sub("out")
    s.client.send(f"UNSUB {sid} 1\r\n")
    s.fill("s.a")
    assert seqs([s.client.next(sid)]) == [1]
    eventually(lambda: not consumer.info("push_bound"))


def test_the_deliver_subject_changes_only_while_unbound_and_pending_messages_follow_at_once(js):
    s, consumer = backlog(js, 2, deliver_subject="old")
    sid = s.client.sub("old")
    consumer.ack(receive(s.client, sid, 2)[0])
    assert error(consumer.update(deliver_subject="new")) == (400, 10013)
    s.client.send(f"UNSUB {sid}\r\n")
    eventually(lambda: not consumer.info("push_bound"))
    ok(consumer.update(deliver_subject="new"))
    assert attempt(s.client.next(s.client.sub("new"))) == (2, 2)


def test_max_ack_pending_paces_a_push_consumer_and_raising_it_releases_more(js):
    s = stream(js)
    s.fill(*["s.a"] * 6)
    consumer, sid = s.push(max_ack_pending=2)
    consumer.ack(receive(s.client, sid, 2)[1])
    assert seqs(receive(s.client, sid, 1)) == [3]
    assert consumer.info("num_ack_pending", "num_pending") == (2, 3)
    ok(consumer.update(max_ack_pending=-1))
    assert seqs(receive(s.client, sid, 3)) == [4, 5, 6]


def test_a_heartbeat_reports_how_far_a_filter_has_looked(js):
    s = stream(js)
    s.fill("s.a", "s.b", "s.b")
    _, sid = s.push(filter_subject="s.a", idle_heartbeat=300 * MS)
    messages, beat = until_status(s.client, sid)
    assert (seqs(messages), beat.headers) == ([1], {"Nats-Last-Consumer": "1", "Nats-Last-Stream": "3"})


def test_heartbeats_reach_a_deliver_group_on_the_deliver_subject_and_count_redeliveries(js):
    s, consumer = backlog(js, 1, deliver_subject="out", deliver_group="workers", idle_heartbeat=100 * MS)
    sid = s.client.sub("out", "workers")

    def next_delivery():
        while (msg := s.client.next(sid)).status:
            pass
        return msg

    consumer.ack(next_delivery(), body="-NAK")
    assert attempt(next_delivery()) == (2, 1)
    beat = s.client.next(sid)
    assert (beat.subject, beat.headers) == ("out", {"Nats-Last-Consumer": "2", "Nats-Last-Stream": "1"})


def test_an_ordered_consumer_numbers_without_gaps_and_its_replacement_resumes(js):
    s = stream(js)
    s.fill(*["s.a", "s.b"] * 4)
    ok(s.remove(3))
    first, sid = ordered(s, filter_subject="s.a")
    assert [numbering(msg) for msg in receive(s.client, sid, 3)] == [(1, 1, 1), (1, 5, 2), (1, 7, 3)]
    assert first.info("num_ack_pending", "num_redelivered", "num_pending") == (0, 0, 0)
    ok(first.api("DELETE"))
    _, sid = ordered(s, filter_subject="s.a", deliver_policy="by_start_sequence", opt_start_seq=2)
    assert [numbering(msg) for msg in receive(s.client, sid, 2)] == [(1, 5, 1), (1, 7, 2)]


def test_flow_control_ignores_a_wrong_answer_and_takes_the_right_one_from_any_connection(js):
    s = stream(js, storage="memory")
    for _ in range(100):
        ok(s.publish("s.a", bytes(100_000)))
    _, sid = s.push(ack_policy="none", flow_control=True, idle_heartbeat=500 * MS)

    def stall():
        while "Nats-Consumer-Stalled" not in (msg := s.client.next(sid)).headers:
            pass
        return msg.headers

    stalled = stall()
    request = stalled["Nats-Consumer-Stalled"]
    assert request.startswith("$JS.FC.") and int(stalled["Nats-Last-Consumer"]) > 0
    s.client.pub(request + "x")
    assert stall() == stalled
    js.client().pub(request)
    while (msg := s.client.next(sid)).status:
        pass
    assert meta(msg).consumer_seq == int(stalled["Nats-Last-Consumer"]) + 1


def test_a_rate_limit_in_bits_per_second_spreads_deliveries_out(js):
    s = stream(js, max_msg_size=2000)
    for _ in range(22):
        ok(s.publish("s.a", bytes(1000)))
    watch = Stopwatch()
    # A burst of max_msg_size is free; the other 20,000 bytes take half a second.
    _, sid = s.push(ack_policy="none", rate_limit_bps=8 * 40_000)
    assert seqs(receive(s.client, sid, 22)) == list(range(1, 23))
    assert watch.seconds >= 0.4
