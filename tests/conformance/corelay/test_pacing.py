"""What the broker itself sends to a stream is paced, so it is neither lost nor piled up."""

from jetstream_helpers import ok, stream
from linux import peak_memory_mib
from wire import eventually

MIB = 1 << 20


def test_batches_of_direct_gets_that_a_stream_captures_take_bounded_memory_and_all_arrive(js):
    s = stream(js, storage="memory", allow_direct=True)
    for _ in range(10):
        ok(s.publish("s.a", bytes(MIB // 2)))
    sink = s.sibling("SINK", subjects=["sink"], max_msgs=1)
    s.client.send('PUB $JS.API.DIRECT.GET.S sink 21\r\n{"seq":1,"batch":100}\r\n' * 60)
    eventually(lambda: sink.state("last_seq") == 60 * 11, 30)
    assert peak_memory_mib(js.process.pid) < 200


def test_a_stream_that_captures_its_own_direct_gets_refuses_them_rather_than_hoard_the_answers(js):
    s = stream(js, storage="memory", allow_direct=True, max_msgs_per_subject=1)
    ok(s.publish("s.a", bytes(MIB // 2)))
    s.client.send("PUB $JS.API.DIRECT.GET.S.s.a s.reply 0\r\n\r\n" * 2000)
    eventually(lambda: ok(js.client().api("STREAM.LIST"))["streams"][0]["state"]["last_seq"] == 2001, 30)
    assert peak_memory_mib(js.process.pid) < 200
    assert s.direct(last_by_subj="s.a").data == bytes(MIB // 2)


def test_a_message_that_two_streams_republish_to_each_other_comes_to_rest(js):
    one = stream(js, "ONE", republish={"src": "one.>", "dest": "two.>"})
    two = stream(js, "TWO", republish={"src": "two.>", "dest": "one.>"})
    ok(one.publish("one.a"))
    eventually(lambda: "in a cycle" in js.log)
    assert (one.state("messages"), two.state("messages")) == (9, 9)


def test_a_message_that_a_client_forwards_with_its_headers_is_republished_every_time(js):
    s = stream(js, republish={"src": "s.>", "dest": "seen.>"})
    sid = s.client.sub("seen.>")
    ok(s.publish("s.a", "x", {"Nats-Stream": "OTHER", "Corelay-Republish-Hops": "16"}))
    assert s.client.next(sid).headers["Corelay-Republish-Hops"] == "0"
