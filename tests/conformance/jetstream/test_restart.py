"""What is still there after a clean stop, and after a kill."""

from jetstream_helpers import (
    SECOND,
    attempt,
    both_signals,
    error,
    numbering,
    ok,
    receive,
    restart,
    seqs,
    settle,
    stream,
)


@both_signals
def test_acknowledged_publishes_and_the_configuration_survive(js, how):
    s = stream(js)
    ok(s.update(description="updated", max_msgs=100))
    ok(s.publish("s.a", bytes(range(256)), {"K": "v"}))
    s.fill("s.b", "s.c")
    before, messages = s.info(), s.messages()
    restart(js, how, s)
    after = s.info()
    for part in ["config", "created", "state"]:
        assert after[part] == before[part]
    assert s.messages() == messages
    assert s.publish("s.a")["seq"] == 4


@both_signals
def test_what_was_deleted_or_purged_stays_gone(js, how):
    s, doomed = stream(js), stream(js, "DOOMED")
    s.fill("s.a", "s.a", "s.b", "s.a", "s.a", "s.b", "s.a")
    ok(s.purge(filter="s.b"))
    ok(s.remove(7))
    ok(s.consumer().api("DELETE"))
    ok(doomed.api("DELETE"))
    restart(js, how, s)
    assert (s.stored(), s.span()) == ([1, 2, 4, 5], (4, 1, 7))
    assert (s.client.api("STREAM.NAMES")["streams"], s.consumer_names()) == (["S"], [])


@both_signals
def test_a_durable_consumer_keeps_its_position_and_ack_floor(js, how):
    s = stream(js)
    s.fill(*["s.a", "s.b"] * 5)
    consumer = s.consumer(filter_subject="s.a", max_deliver=7)
    first, second, _, fourth = consumer.take(4)
    consumer.ack(first, second, fourth)
    config = consumer.info("config")
    settle(how)
    restart(js, how, consumer)
    assert consumer.info("config", "num_ack_pending", "num_pending") == (config, 1, 1)
    assert (consumer.position("delivered"), consumer.position("ack_floor")[0]) == ((4, 7), 2)
    assert numbering(consumer.one()) == (1, 9, 5)


@both_signals
def test_unacknowledged_messages_return_with_their_delivery_count(js, how):
    s = stream(js)
    s.fill("s.a", "s.a")
    consumer = s.consumer(ack_wait=2 * SECOND)
    failed, done = consumer.take(2)
    consumer.ack(done)
    consumer.ack(failed, body="-NAK")
    assert attempt(consumer.one()) == (2, 1)
    settle(how)
    restart(js, how, consumer)
    assert attempt(consumer.one()) == (3, 1)
    assert consumer.info("num_ack_pending") == 1


@both_signals
def test_a_push_consumer_resumes_when_its_subscriber_returns(js, how):
    s = stream(js)
    s.fill("s.a")
    consumer = s.consumer(deliver_subject="out")
    consumer.ack(*receive(s.client, s.client.sub("out"), 1))
    settle(how)
    restart(js, how, s)
    s.fill("s.a", "s.a")
    assert seqs(receive(s.client, s.client.sub("out"), 2)) == [2, 3]


@both_signals
def test_memory_streams_and_memory_consumers_vanish(js, how):
    on_disk, in_memory = stream(js), stream(js, "M", storage="memory")
    in_memory.fill("m.a")
    in_memory.consumer()
    on_disk.consumer("KEPT")
    on_disk.consumer("VOLATILE", mem_storage=True)
    restart(js, how, on_disk, in_memory)
    assert error(in_memory.api("INFO")) == (404, 10059)
    assert on_disk.consumer_names() == ["KEPT"]
