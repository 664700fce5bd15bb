"""What the broker itself sends to a stream is paced, so it is neither lost nor piled up."""

from concurrent.futures import ThreadPoolExecutor

from jetstream_helpers import Stream, ok, stream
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
    assert (one.state("messages"), two.state("messages")) == (10, 9)


def test_a_long_chain_of_republishes_reaches_its_end(js):
    one = stream(js, "ONE", republish={"src": "one.x.>", "dest": "two.>"})
    two = stream(js, "TWO", republish={"src": "two.x.>", "dest": "one.>"})
    ok(one.publish("one." + "x." * 100 + "end"))
    eventually(lambda: (one.state("messages"), two.state("messages")) == (51, 50))
    assert "in a cycle" not in js.log


def test_a_cycle_that_lengthens_its_subject_comes_to_rest(js):
    one = stream(js, "ONE", storage="memory", republish={"src": "one.>", "dest": "two.x.>"})
    two = stream(js, "TWO", storage="memory", republish={"src": "two.>", "dest": "one.>"})
    ok(one.publish("one.a"))
    eventually(lambda: "in a cycle" in js.log, 30)
    assert (one.state("messages"), two.state("messages")) == (513, 513)


def test_a_cycle_that_doubles_its_messages_takes_bounded_memory_and_refuses_no_request(start):
    def account(name, other):
        imports = ", ".join(f'{{stream: {{account: {other}, subject: "out.{it}"}}, prefix: s}}' for it in "a*")
        users = f"users: [{{user: {name}, password: {name}}}]"
        return f"{name} {{ jetstream: enabled, {users}, exports: [{{stream: 'out.*'}}], imports: [{imports}] }}"

    server = start(jetstream=True, config=f"accounts {{\n{account('A', 'B')}\n{account('B', 'A')}\n}}")
    a, b = (Stream(server.client(user=name, **{"pass": name})) for name in "AB")
    for s in (a, b):
        ok(s.create(subjects=["s.>"], storage="memory", max_msgs=1, republish={"src": "s.out.a", "dest": "out.a"}))
    ok(a.publish("s.out.a", bytes(MIB // 16)))
    eventually(lambda: "in a cycle" in server.log, 30)
    eventually(lambda: a.client.api("STREAM.LIST")["streams"][0]["state"]["last_seq"] > 1500, 60)
    for s in (a, b):
        inbox, sid = s.client.inbox()
        s.client.pub("$JS.API.STREAM.INFO.S", b"", inbox)
        ok(s.client.next(sid, 60).json())
    assert peak_memory_mib(server.process.pid) < 300


def publish_at_once(js, subjects):
    senders = [(client := js.client(), subject, *client.inbox()) for subject in subjects]

    def publish(client, subject, inbox, sid):
        client.pub(subject, bytes(1_000_000), inbox)
        return client.next(sid, 60).json()

    with ThreadPoolExecutor(len(senders)) as pool:
        for ack in pool.map(publish, *zip(*senders, strict=True)):
            ok(ack)


def test_two_streams_that_copy_to_each_other_without_a_loop_lose_nothing_in_a_burst(start):
    js, count = start("--shards", "2", jetstream=True), 70
    a = stream(js, "A", republish={"src": "a.in", "dest": "b.copy"})
    b = stream(js, "B", republish={"src": "b.in", "dest": "a.copy"})
    publish_at_once(js, ["a.in", "b.in"] * count)
    eventually(lambda: (a.state("messages"), b.state("messages")) == (2 * count, 2 * count), 30)


def test_a_chain_that_passes_two_streams_several_times_and_then_ends_loses_nothing_in_a_burst(start):
    js, count = start("--shards", "2", jetstream=True), 70
    a = stream(js, "A", storage="memory", max_msgs=1, republish={"src": "a.x.>", "dest": "b.>"})
    b = stream(js, "B", storage="memory", max_msgs=1, republish={"src": "b.x.>", "dest": "a.>"})
    publish_at_once(js, ["a.x.x.x.x.x.end", "b.x.x.x.x.x.end"] * count)
    eventually(lambda: (a.state("last_seq"), b.state("last_seq")) == (6 * count, 6 * count), 30)
    assert "in a cycle" not in js.log


def test_a_message_that_a_client_forwards_with_its_headers_is_republished_every_time(js):
    s = stream(js, republish={"src": "s.>", "dest": "seen.>"})
    sid = s.client.sub("seen.>")
    forwarded = {"Corelay-Republish-Hops": "16", "Corelay-Republish-Chain": "7"}
    for headers in (forwarded, forwarded | {"Nats-Stream": "OTHER"}):
        ok(s.publish("s.a", "x", headers))
        seen = s.client.next(sid).headers
        assert seen["Corelay-Republish-Hops"] == "0" and seen["Corelay-Republish-Chain"] != "7"
