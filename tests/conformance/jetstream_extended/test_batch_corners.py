"""Atomic batches at their limits and with other features, and fast batches."""

from jetstream_helpers import Stream, error, ok, payload, pick, publish_batch, stored_headers, stream

COMMIT = {"Nats-Batch-Commit": "1"}
END = {"Nats-Batch-Commit": "eob"}


def part(number, batch_id="b"):
    return {"Nats-Batch-Id": batch_id, "Nats-Batch-Sequence": str(number)}


def commit(s, *messages, data="x"):
    """Sends (subject, headers) pairs as one batch."""
    for number, (subject, headers) in enumerate(messages[:-1], 1):
        assert s.client.request(subject, data, part(number) | headers).data == b""
    return s.publish(messages[-1][0], data, part(len(messages)) | messages[-1][1] | COMMIT)


def test_each_message_is_checked_against_those_before_it(js):
    s = stream(js, allow_atomic=True, allow_rollup_hdrs=True, max_msgs=4, discard="new")
    assert s.info()["config"]["metadata"]["_nats.req.level"] == "2"
    ok(s.publish_id("s.old", "seen"))
    first = ("s.a", {"Nats-Msg-Id": "new"})
    for subject, headers, code in [
        ("s.b", {"Nats-Msg-Id": "new"}, 10201),
        ("s.b", {"Nats-Msg-Id": "seen"}, 10201),
        ("s.b", {"Nats-Expected-Last-Msg-Id": "new"}, 10177),
        ("s.b", {"Nats-Expected-Last-Sequence": "1"}, 10071),
        ("s.b", {"Nats-Expected-Last-Sequence": "2"}, 10164),
        ("s.a", {"Nats-Expected-Last-Subject-Sequence": "0"}, 10164),
        ("s.a", {"Nats-Rollup": "sub"}, 10111),
        ("s.b", {"Nats-Rollup": "all"}, 10111),
        ("s.b", {"Nats-TTL": "5"}, 10166),
    ]:
        assert error(commit(s, first, (subject, headers)))[1] == code, headers
    assert error(commit(s, *[("s.a", {})] * 4))[1] == 10077
    assert s.span() == (1, 1, 1)
    assert commit(s, first, ("s.old", {"Nats-Rollup": "sub", "Nats-Required-Api-Level": "0"}))["seq"] == 3
    assert s.stored() == [2, 3]
    assert stored_headers(s.get(3)) == part(2) | COMMIT | {"Nats-Rollup": "sub"}
    assert pick(s.publish_id("s.a", "new"), "seq", "duplicate") == (2, True)
    assert error(Stream(s.client, "T").create(allow_atomic=True, persist_mode="async")) == (500, 10052)

    counts = stream(js, "N", allow_atomic=True, allow_msg_counter=True)
    answer = commit(counts, *[("n.a", {"Nats-Incr": "+2"})] * 3, data="")
    assert answer == {"stream": "N", "seq": 3, "batch": "b", "count": 3}
    assert payload(counts.get(3)) == b'{"val":"6"}'


def test_a_batch_that_is_sent_again_is_a_duplicate_whatever_its_guards_say(js):
    s = stream(js, allow_atomic=True)
    for subject, guard in [("s.a", "Nats-Expected-Last-Sequence"), ("s.b", "Nats-Expected-Last-Subject-Sequence")]:
        messages = (subject, {"Nats-Msg-Id": subject, guard: "0"}), ("s.c", {})
        ok(commit(s, *messages))
        assert error(commit(s, *messages)) == (400, 10201)
    assert error(s.publish("s.a", "x", part(1) | {"Nats-Batch-Commit": ""})) == (400, 10200)
    assert s.span() == (4, 1, 4)


def test_a_large_batch_commits_in_a_stream_that_republishes(js):
    s = stream(js, allow_atomic=True, republish={"src": "s.>", "dest": "seen.>"})
    sid = s.client.sub("seen.last")
    for number in range(1, 20):
        s.client.pub("s.a", bytes(1_000_000), headers=part(number))
    s.client.pub("s.last", "x", headers=part(20) | COMMIT)
    assert s.client.next(sid, 30).headers["Nats-Sequence"] == "20"
    assert s.span() == (20, 1, 20)


def test_a_thousand_messages_commit_and_the_limits_then_apply(js):
    s = stream(js, allow_atomic=True, max_msgs_per_subject=1)
    for number in range(1, 1001):
        s.client.pub(f"s.{number % 3}", str(number), headers=part(number))
    assert pick(s.publish("s.end", "", part(1001) | END), "seq", "count") == (1000, 1000)
    assert s.stored() == [998, 999, 1000]


def test_the_servers_limits_abandon_or_refuse_a_batch(start, tmp_path):
    limits = 'max_inflight_per_stream: 2, max_inflight_total: 3, max_msgs: 2, timeout: "1s"'
    server = start(config=f'jetstream {{ store_dir: "{tmp_path}/store", limits {{ batch {{ {limits} }} }} }}')
    s = stream(server, allow_atomic=True)
    t = stream(server, "T", allow_atomic=True)
    sid = s.client.sub("$JS.EVENT.ADVISORY.STREAM.BATCH_ABANDONED.*")

    def abandoned():
        return pick(s.client.next(sid).json(), "stream", "batch", "reason")

    refusal = publish_batch(s, "long", "s.a", "s.a", "s.a")["error"]
    assert pick(refusal, "err_code", "description") == (10199, "atomic publish batch is too large: 2")
    assert abandoned() == ("S", "long", "large")
    assert error(s.publish("s.a", "x", part(4, "long"))) == (400, 10199)
    assert error(s.publish("s.a", "x", part(1) | {"Nats-Required-Api-Level": "99"})) == (412, 10185)
    assert abandoned() == ("S", "b", "unsupported")
    assert error(s.publish("s.a", "x", part(1) | END)) == (400, 10176)
    assert abandoned() == ("S", "b", "incomplete")

    for handle, subject, batch_id in [(s, "s.a", "1"), (s, "s.a", "2"), (t, "t.a", "3")]:
        publish_batch(handle, batch_id, subject, commit=False)
    assert error(publish_batch(s, "4", "s.a")) == error(publish_batch(t, "4", "t.a")) == (429, 10210)
    ok(s.update(allow_atomic=False))
    ok(s.update(allow_atomic=True))
    assert error(s.publish("s.a", "x", part(2, "1") | COMMIT)) == (400, 10176)
    ok(publish_batch(t, "4", "t.a"))
    assert abandoned() == ("T", "3", "timeout")


class Fast:
    def __init__(self, handle, batch_id, flow, gaps):
        self.client, self.prefix = handle.client, f"_FAST.{batch_id}.{flow}.{gaps}"
        self.sid = self.client.sub(f"_FAST.{batch_id}.>")

    def send(self, seq, operation, answers=0, headers=None):
        """Returns the next answers."""
        self.client.pub("s.a", str(seq), reply=f"{self.prefix}.{seq}.{operation}.$FI", headers=headers)
        return [self.client.next(self.sid).json() for _ in range(answers)]


def ack(seq, msgs):
    return {"type": "ack", "seq": seq, "msgs": msgs}


def end(seq, batch_id, count):
    return {"stream": "S", "seq": seq, "batch": batch_id, "count": count}


def test_a_fast_batch_is_stored_as_it_comes_and_acknowledged_in_steps(js):
    s = stream(js)
    alone = Fast(s, "a", 2, "fail")
    assert error(alone.send(1, 0, 1)[0]) == (400, 10205)
    assert ok(s.update(allow_batched=True))["config"]["metadata"]["_nats.req.level"] == "4"
    for batch, seq, operation, code in [
        (alone, 2, 1, 10208),
        (alone, 1, 9, 10206),
        (Fast(s, "i" * 65, 2, "ok"), 1, 0, 10207),
    ]:
        assert error(batch.send(seq, operation, 1)[0]) == (400, code)
    assert alone.send(1, 0, 1) + alone.send(2, 1, 1) + alone.send(3, 1) == [ack(0, 2), ack(2, 2)]
    assert alone.send(3, 4, 1) == [ack(2, 2)]
    assert s.span() == (3, 1, 3)

    second = Fast(s, "b", 3, "fail")
    assert second.send(1, 0, 2) + second.send(2, 1) + second.send(3, 1, 1) == [ack(0, 1), ack(1, 2), ack(3, 3)]
    assert second.send(4, 3, 1) == [end(6, "b", 3)]
    assert alone.send(4, 2, 1) == [end(7, "a", 4)]
    assert Fast(s, "c", 5, "ok").send(1, 2, 1) == [end(8, "c", 1)]


def test_gaps_and_refusals_end_a_fast_batch_unless_it_allows_gaps(js):
    s = stream(js, allow_batched=True)
    wrong = {"Nats-Expected-Stream": "T"}
    strict = Fast(s, "a", 10, "fail")
    assert strict.send(1, 0, 1) == [ack(0, 10)]
    assert strict.send(3, 1, 2) == [{"type": "gap", "last_seq": 2, "seq": 3}, end(1, "a", 1)]
    assert error(strict.send(4, 1, 1)[0]) == (400, 10208)
    flow, refusal = strict.send(1, 0, 2, wrong)
    assert (flow, error(refusal)) == (ack(0, 10), (400, 10060))
    strict.send(1, 0, 1, {"Nats-Msg-Id": "x"})
    refusal, last = strict.send(2, 1, 2, wrong)
    assert (pick(refusal, "type", "seq"), error(refusal), last) == (("err", 2), (400, 10060), end(2, "a", 1))
    assert strict.send(1, 2, 1, {"Nats-Msg-Id": "x"}) == [end(2, "a", 1) | {"duplicate": True}]
    strict.send(1, 0, 1)
    assert strict.send(2, 4, 2) == [{"type": "gap", "last_seq": 2, "seq": 3}, end(3, "a", 1)]

    lax = Fast(s, "b", 4, "ok")
    lax.send(1, 0, 1)
    assert lax.send(2, 1, 1, wrong)[0]["type"] == "err"
    assert lax.send(9, 1, 2) == [{"type": "gap", "last_seq": 3, "seq": 9}, ack(8, 4)]
    assert lax.send(10, 1, 0, {"Nats-Msg-Id": "x"}) + lax.send(12, 4, 2) == [
        {"type": "gap", "last_seq": 11, "seq": 13},
        ack(12, 4),
    ]
    assert lax.send(5, 1, 2) == [{"type": "gap", "last_seq": 13, "seq": 5}, end(5, "b", 12)]
