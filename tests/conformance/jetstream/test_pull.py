"""Pull requests and the statuses that end them."""

from jetstream_helpers import MS, SECOND, Consumer, Stopwatch, left_over, ok, receive, seqs, stream, until_status
from wire import eventually


def test_a_request_may_be_empty_a_number_or_json_and_a_full_batch_ends_silently(js):
    s = stream(js)
    s.fill(*["s.a"] * 8)
    consumer = s.consumer()
    inbox, sid = s.client.inbox()
    for body, expected in [("", [1]), ("2", [2, 3]), ('{"batch":3}', [4, 5, 6])]:
        s.client.pub(consumer.next_subject, body, inbox)
        assert seqs(receive(s.client, sid, len(expected))) == expected
    assert s.client.drain(sid) == []
    assert s.client.request(consumer.next_subject, "{broken").status[0] == 400


def test_a_request_waits_and_forwards_each_message_as_it_is_stored(js):
    s = stream(js)
    consumer = s.consumer()
    sid = consumer.pull(batch=2)
    for seq in (1, 2):
        eventually(lambda: consumer.info("num_waiting") == 1)
        s.fill("s.a")
        assert seqs(receive(s.client, sid, 1)) == [seq]
    assert consumer.info("num_waiting") == 0


def test_an_expired_request_ends_with_408_and_what_it_was_still_owed(js):
    s = stream(js)
    s.fill("s.a", "s.a")
    consumer, watch = s.consumer(), Stopwatch()
    messages, end = until_status(s.client, consumer.pull(batch=5, expires=700 * MS))
    assert seqs(messages) == [1, 2] and watch.seconds >= 0.7
    assert (end.status, end.headers, end.reply, end.data) == ((408, "Request Timeout"), left_over(3, 0), None, b"")


def test_no_wait_gives_what_there_is_and_then_404(js):
    s = stream(js)
    s.fill("s.a", "s.a")
    consumer = s.consumer()
    for expected in ([1, 2], []):
        messages, end = until_status(s.client, consumer.pull(batch=5, no_wait=True))
        assert (seqs(messages), end.status, end.headers) == (expected, (404, "No Messages"), {})


def test_no_wait_with_an_expiry_waits_for_the_first_messages_only(js):
    s = stream(js)
    consumer = s.consumer()
    assert s.client.next(consumer.pull(batch=5, no_wait=True, expires=200 * MS)).status == (408, "Request Timeout")
    sid = consumer.pull(batch=5, no_wait=True, expires=60 * SECOND)
    eventually(lambda: consumer.info("num_waiting") == 1)
    s.fill("s.a")
    messages, end = until_status(s.client, sid)
    assert (seqs(messages), end.status) == ([1], (404, "No Messages"))


def test_max_bytes_counts_subject_reply_headers_and_body(js):
    s = stream(js)
    for _ in range(5):
        ok(s.publish("s.a", "x" * 100, {"K": "v"}))
    consumer = s.consumer()
    first = consumer.one()
    size = len(first.subject) + len(first.reply) + len(first.raw_headers) + len(first.data)
    messages, end = until_status(s.client, consumer.pull(batch=10, max_bytes=3 * size - 1))
    assert seqs(messages) == [2, 3]
    assert (end.status, end.headers) == ((409, "Message Size Exceeds MaxBytes"), left_over(8, size - 1))
    messages, end = until_status(s.client, consumer.pull(batch=1, max_bytes=size + 7))
    assert (seqs(messages), end.status, end.headers) == ([4], (409, "Batch Completed"), left_over(0, 7))


def test_a_waiting_request_gets_the_heartbeats_it_asks_for(js):
    s = stream(js)
    s.fill("s.other", "s.a")
    consumer = s.consumer(filter_subject="s.a")
    consumer.one()
    sid = consumer.pull(batch=1, expires=60 * SECOND, idle_heartbeat=100 * MS)
    for beat in [s.client.next(sid), s.client.next(sid)]:
        assert beat.status == (100, "Idle Heartbeat")
        assert beat.headers == {"Nats-Last-Consumer": "1", "Nats-Last-Stream": "2"}
    assert s.client.next(consumer.pull(batch=1, expires=SECOND, idle_heartbeat=600 * MS)).status[0] == 400


def test_requests_beyond_the_consumers_limits_get_409(js):
    s = stream(js)
    consumer = s.consumer(max_waiting=2, max_batch=10, max_expires=5 * SECOND, max_bytes=1000)
    for request, description in [
        ({"batch": 11}, "Exceeded MaxRequestBatch of 10"),
        ({"batch": 1, "expires": 60 * SECOND}, "Exceeded MaxRequestExpires of 5s"),
        ({"batch": 1, "max_bytes": 1001}, "Exceeded MaxRequestMaxBytes of 1000"),
    ]:
        assert s.client.next(consumer.pull(**request)).status == (409, description)
    *_, third = [consumer.pull(batch=1) for _ in range(3)]
    assert s.client.next(third).status == (409, "Exceeded MaxWaiting")
    assert consumer.info("num_waiting") == 2


def test_deleting_a_consumer_ends_its_requests_and_later_ones_have_no_responders(js):
    s = stream(js)
    consumer = s.consumer()
    sid = consumer.pull(batch=1)
    eventually(lambda: consumer.info("num_waiting") == 1)
    ok(consumer.api("DELETE"))
    assert s.client.next(sid).status == (409, "Consumer Deleted")
    assert s.client.next(consumer.pull(batch=1)).status == (503, "")


def test_a_request_whose_inbox_is_gone_uses_up_no_message(js):
    s = stream(js)
    consumer = s.consumer()
    abandoned = consumer.pull(batch=1)
    eventually(lambda: consumer.info("num_waiting") == 1)
    s.client.send(f"UNSUB {abandoned}\r\n")
    s.fill("s.a")
    assert consumer.one().reply.startswith("$JS.ACK.S.C.1.1.1.")


def test_waiting_workers_take_turns_message_by_message(js):
    s = stream(js)
    consumer = s.consumer()
    workers = []
    for _ in range(8):
        worker = Consumer(js.client())
        workers.append((worker.client, worker.pull(batch=5)))
        eventually(lambda: consumer.info("num_waiting") == len(workers))
    s.fill(*["s.job"] * 40)
    assert [seqs(receive(client, sid, 5)) for client, sid in workers] == [[*range(n, 41, 8)] for n in range(1, 9)]
