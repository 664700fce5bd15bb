"""Pull requests at their limits: byte budgets, competing requests, heartbeats and inboxes."""

import json

from jetstream_helpers import (
    MS,
    SECOND,
    Consumer,
    attempt,
    backlog,
    left_over,
    numbering,
    ok,
    receive,
    seqs,
    until_status,
)
from wire import eventually


def size(msg):
    return len(msg.subject) + len(msg.reply) + len(msg.raw_headers) + len(msg.data)


def test_a_missing_or_zero_batch_means_one(js):
    s, consumer = backlog(js, 4)
    sids = [consumer.pull(), consumer.pull(batch=0), consumer.pull(expires=60 * SECOND)]
    assert [seqs(receive(s.client, sid, 1)) for sid in sids] == [[1], [2], [3]]
    assert consumer.info("num_pending", "num_waiting") == (1, 0)


def test_a_request_without_a_reply_subject_uses_up_no_message(js):
    s, consumer = backlog(js, 2)
    s.client.pub(consumer.next_subject, "1")
    assert numbering(consumer.one()) == (1, 1, 1)


def test_a_request_may_carry_headers_and_fields_that_the_broker_does_not_know(js):
    s, consumer = backlog(js, 1)
    assert seqs([s.client.request(consumer.next_subject, '{"batch":1,"novel":true}', {"Trace": "1"})]) == [1]


def test_a_no_wait_request_that_is_met_in_full_ends_silently(js):
    s, consumer = backlog(js, 2)
    assert seqs(consumer.take(2, no_wait=True)) == [1, 2]
    assert s.client.drain(quiet=0.1) == []


def test_no_wait_counts_redeliveries_as_available(js):
    s, consumer = backlog(js, 1)
    consumer.ack(consumer.one(), body="-NAK")
    messages, end = until_status(s.client, consumer.pull(batch=3, no_wait=True))
    assert ([attempt(msg) for msg in messages], end.status) == ([(2, 1)], (404, "No Messages"))


def test_no_wait_at_max_ack_pending_waits_for_an_ack_rather_than_deny_the_backlog(js):
    s, consumer = backlog(js, 2, max_ack_pending=1)
    held = consumer.one()
    sid = consumer.pull(batch=1, no_wait=True)
    assert s.client.drain(sid, 0.1) == []
    consumer.ack(held)
    assert seqs(receive(s.client, sid, 1)) == [2]


def test_no_wait_gets_408_when_earlier_requests_have_claimed_the_backlog(js):
    s, consumer = backlog(js, 2, max_ack_pending=1)
    consumer.one()
    consumer.park(batch=5)
    assert s.client.next(consumer.pull(batch=1, no_wait=True)).status == (408, "Requests Pending")


def test_a_request_held_back_by_max_ack_pending_expires_as_usual(js):
    s, consumer = backlog(js, 3, max_ack_pending=1)
    messages, end = until_status(s.client, consumer.pull(batch=3, expires=200 * MS))
    assert (seqs(messages), end.status, end.headers) == ([1], (408, "Request Timeout"), left_over(2, 0))


def test_requests_expire_by_their_own_deadlines_and_free_their_place(js):
    s, consumer = backlog(js, 0, max_waiting=2)
    patient = consumer.park(batch=1, expires=60 * SECOND)
    assert s.client.next(consumer.pull(batch=1, expires=100 * MS)).status == (408, "Request Timeout")
    later = consumer.park(batch=1)
    s.fill("s.a", "s.a")
    assert seqs([s.client.next(patient), s.client.next(later)]) == [1, 2]


def test_requests_that_share_an_inbox_are_counted_and_ended_separately(js):
    s, consumer = backlog(js, 0)
    inbox, sid = s.client.inbox()
    for batch, wait_ms in [(2, 100), (3, 300)]:
        s.client.pub(consumer.next_subject, json.dumps({"batch": batch, "expires": wait_ms * MS}), inbox)
    assert [s.client.next(sid).headers for _ in range(2)] == [left_over(2, 0), left_over(3, 0)]


def test_a_wildcard_inbox_gets_messages_on_their_own_subject_and_statuses_on_the_reply(js):
    s, consumer = backlog(js, 1)
    sid = s.client.sub("inbox.*")
    s.client.pub(consumer.next_subject, '{"batch":2,"no_wait":true}', "inbox.7")
    (msg,), end = until_status(s.client, sid)
    assert (msg.subject, end.subject) == ("s.a", "inbox.7")


def test_the_inbox_may_be_a_queue_subscription_on_another_connection(js):
    s, consumer = backlog(js, 2)
    reader = js.client()
    sid = reader.sub("inbox", "readers")
    s.client.pub(consumer.next_subject, "2", "inbox")
    assert seqs(receive(reader, sid, 2)) == [1, 2]


def test_the_requests_of_a_closed_connection_stop_counting_and_use_up_nothing(js):
    s, consumer = backlog(js, 0, max_waiting=1)
    gone = Consumer(js.client())
    gone.park(batch=5)
    gone.client.close()
    eventually(lambda: consumer.info("num_waiting") == 0)
    s.fill("s.a")
    assert numbering(consumer.one()) == (1, 1, 1)


def test_a_byte_budget_that_is_used_up_exactly_ends_silently(js):
    s, consumer = backlog(js, 5)
    assert seqs(consumer.take(1)) == [1]
    sid = consumer.pull(batch=10, max_bytes=2 * size(consumer.one()))
    assert seqs(receive(s.client, sid, 2)) == [3, 4]
    assert (s.client.drain(sid, 0.1), consumer.info("num_waiting", "num_pending")) == ([], (0, 1))


def test_an_expired_request_reports_its_unused_bytes(js):
    s, consumer = backlog(js, 2)
    messages, end = until_status(s.client, consumer.pull(batch=5, max_bytes=1000, expires=200 * MS))
    assert seqs(messages) == [1, 2]
    assert (end.status, end.headers) == ((408, "Request Timeout"), left_over(3, 1000 - sum(map(size, messages))))


def test_a_message_too_big_for_one_request_goes_untouched_to_the_next(js):
    s, consumer = backlog(js, 0)
    small, large = consumer.park(batch=4, max_bytes=100), consumer.park(batch=1)
    ok(s.publish("s.a", "x" * 200))
    end = s.client.next(small)
    assert (end.status, end.headers) == ((409, "Message Size Exceeds MaxBytes"), left_over(4, 100))
    assert numbering(s.client.next(large)) == (1, 1, 1)


def test_a_redelivery_too_big_for_a_request_does_not_count_as_an_attempt(js):
    s, consumer = backlog(js, 2, max_deliver=2)
    consumer.ack(consumer.one(), body="-NAK")
    for _ in range(2):
        assert s.client.next(consumer.pull(batch=1, max_bytes=10)).status == (409, "Message Size Exceeds MaxBytes")
    assert numbering(consumer.one()) == (2, 1, 2)


def test_with_headers_only_the_byte_budget_counts_what_is_sent(js):
    s, consumer = backlog(js, 0, headers_only=True)
    ok(s.publish("s.a", "x" * 5000))
    (msg,), end = until_status(s.client, consumer.pull(batch=1, max_bytes=500))
    assert (msg.headers, msg.data) == ({"Nats-Msg-Size": "5000"}, b"")
    assert (end.status, end.headers) == ((409, "Batch Completed"), left_over(0, 500 - size(msg)))


def test_requests_at_or_without_the_consumers_limits_are_accepted(js):
    _, consumer = backlog(js, 3, max_batch=2, max_expires=5 * SECOND, max_bytes=1000)
    assert seqs([consumer.one()]) == [1]
    assert seqs(consumer.take(2, expires=5 * SECOND, max_bytes=1000)) == [2, 3]


def test_a_heartbeat_needs_an_expiry_of_twice_its_interval_and_ends_with_its_request(js):
    s, consumer = backlog(js, 0)
    assert s.client.next(consumer.pull(batch=1, idle_heartbeat=100 * MS)).status[0] == 400
    sid = consumer.pull(batch=1, idle_heartbeat=100 * MS, expires=200 * MS)
    while (msg := s.client.next(sid)).status == (100, "Idle Heartbeat"):
        assert msg.headers == {"Nats-Last-Consumer": "0", "Nats-Last-Stream": "0"}
    assert msg.status == (408, "Request Timeout")
    assert s.client.drain(sid) == []


def test_heartbeats_go_on_while_max_ack_pending_holds_messages_back(js):
    s, consumer = backlog(js, 2, max_ack_pending=1)
    messages, beat = until_status(s.client, consumer.pull(batch=2, idle_heartbeat=300 * MS, expires=60 * SECOND))
    assert (seqs(messages), beat.status, beat.headers["Nats-Last-Consumer"]) == ([1], (100, "Idle Heartbeat"), "1")


def test_deleting_the_stream_ends_every_waiting_request(js):
    s, consumer = backlog(js, 0)
    sids = [consumer.park(batch=1) for _ in range(2)]
    ok(s.api("DELETE"))
    assert [s.client.next(sid).status for sid in sids] == [(409, "Consumer Deleted")] * 2
