"""What JetStream sends is routed like any other message, whatever the client's options."""

import json

from jetstream_helpers import (
    Consumer,
    Stream,
    backlog,
    error,
    listen,
    ok,
    payload,
    receive,
    seqs,
    stored_headers,
    stream,
)
from wire import eventually


def test_a_client_without_echo_still_publishes_into_streams_and_reads_its_own_messages(js):
    s = Stream(js.client(echo=False))
    ok(s.create(subjects=["s.>"]))
    _, sid = s.push("PUSH")
    assert s.publish("s.a")["seq"] == 1
    consumer = s.consumer()
    consumer.ack(pulled := consumer.one())
    assert seqs([pulled, s.client.next(sid)]) == [1, 1]


def test_a_client_without_header_support_gets_bare_bodies_and_empty_statuses(js):
    s = stream(js)
    ok(s.publish("s.a", "body", {"K": "v"}))
    s.consumer()
    old = Consumer(js.client(headers=False, no_responders=False))
    sid = old.pull(batch=2, no_wait=True)
    msg, end = old.client.next(sid), old.client.next(sid)
    assert (msg.raw_headers, msg.data, seqs([msg])) == (b"", b"body", [1])
    assert (end.raw_headers, end.data, end.reply) == (b"", b"", None)


def test_deliveries_do_not_reach_subscribers_of_the_original_subject_again(js):
    s, consumer = backlog(js, 1)
    listener = listen(js, "s.>")
    consumer.one()
    assert (listener.drain(quiet=0.1), s.state("messages")) == ([], 1)


def test_a_push_consumer_feeds_another_stream_which_stores_the_original_subject(js):
    s, copy = stream(js), stream(js, "COPY", subjects=["out"])
    ok(s.publish("s.a", "body", {"K": "v"}))
    s.consumer(deliver_subject="out", ack_policy="none")
    (stored,) = eventually(copy.messages)
    assert (stored["subject"], payload(stored), stored_headers(stored)) == ("s.a", b"body", {"K": "v"})


def test_a_pull_request_may_name_another_streams_subject_as_its_inbox(js):
    s, consumer = backlog(js, 2)
    copy = stream(js, "COPY")
    s.client.pub(consumer.next_subject, "2", "copy.in")
    eventually(lambda: [payload(stored) for stored in copy.messages()] == [b"1", b"2"])
    # The second stream's publish acks go to the ack subjects, and are not acknowledgements.
    assert consumer.info("num_ack_pending") == 2


def test_a_publish_ack_may_be_stored_by_another_stream(js):
    s, acks = stream(js), stream(js, "ACKS")
    s.client.pub("s.a", "x", "acks.in")
    (stored,) = eventually(acks.messages)
    assert (stored["subject"], json.loads(payload(stored))) == ("acks.in", {"stream": "S", "seq": 1})


def test_a_stream_is_no_member_of_a_queue_group_on_its_subject(js):
    s, worker = stream(js), js.client()
    sid = worker.sub("s.a", "workers")
    s.fill(*["s.a"] * 20)
    assert len(receive(worker, sid, 20)) == s.state("messages") == 20


def test_subscribers_may_watch_api_requests_and_acks_without_taking_them(js):
    requests, acks = listen(js, "$JS.API.STREAM.CREATE.*"), listen(js, "$JS.ACK.>")
    _, consumer = backlog(js, 1)
    consumer.ack(msg := consumer.one())
    assert (requests.next().json()["name"], acks.next().subject) == ("S", msg.reply)


def test_publishers_on_many_connections_share_one_numbering_and_keep_their_own_order(js):
    s, publishers = stream(js), [js.client() for _ in range(6)]
    for number in range(50):
        for index, publisher in enumerate(publishers):
            publisher.pub(f"s.{index}", str(number))
    messages = s.consumer(ack_policy="none").take(300)
    assert seqs(messages) == list(range(1, 301))
    for index in range(6):
        assert [int(msg.data) for msg in messages if msg.subject == f"s.{index}"] == list(range(50))


def test_of_simultaneous_claims_to_one_name_exactly_one_wins(js):
    clients = [js.client() for _ in range(8)]
    inboxes = [client.inbox() for client in clients]
    for number, (client, (inbox, _)) in enumerate(zip(clients, inboxes, strict=True)):
        client.pub("$JS.API.STREAM.CREATE.S", json.dumps({"name": "S", "max_msgs": number + 1}), inbox)
    answers = [client.next().json() for client in clients]
    assert [error(answer) for answer in answers if "error" in answer] == [(400, 10058)] * 7
