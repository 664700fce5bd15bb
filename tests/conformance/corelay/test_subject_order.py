"""`corelay.max_ack_pending_per_subject` holds back one subject's messages while the others go on."""

import signal

from jetstream_helpers import attempt, meta, ok, restart, seqs, stream, until_status


def limit(count):
    return {"corelay.max_ack_pending_per_subject": str(count)}


def fetch(consumer):
    return until_status(consumer.client, consumer.pull(batch=100, no_wait=True))[0]


def test_a_subject_waits_for_its_ack_through_naks_removals_and_a_kill(js):
    s = stream(js, retention="interest")
    c, other = s.consumer(max_deliver=2, metadata=limit(1)), s.consumer("OTHER")
    s.fill("s.a", "s.b", "s.a", "s.b", "s.a", "s.a", "s.c", "s.a")
    other.ack(*other.take(8))
    a, b, last = fetch(c)
    assert (seqs([a, b, last]), meta(last).pending, len(s.stored())) == ([1, 2, 7], 5, 8)
    c.ack(b, last)
    c.ack(a, body="-NAK")
    a, b = fetch(c)
    assert (attempt(a), attempt(b)) == ((2, 1), (1, 4))
    c.ack(b)
    c.ack(a, body="-NAK")
    assert (c.info("num_pending", "num_ack_pending"), c.position("ack_floor")[1]) == ((4, 0), 2)
    ok(s.remove(3))
    assert (c.info("num_pending"), c.position("ack_floor")[1]) == (3, 4)
    restart(js, signal.SIGKILL, s, c)
    assert (s.stored(), c.info("num_pending"), seqs(fetch(c))) == ([1, 5, 6, 8], 3, [5])
    ok(s.purge(seq=6))
    assert seqs(fetch(c)) == [6]
    ok(s.purge())
    s.fill("s.a", "s.a")
    assert (seqs(fetch(c)), c.info("num_pending")) == ([9], 1)


def test_the_limit_can_be_set_changed_and_lifted(js):
    s = stream(js, storage="memory")
    c = s.consumer()
    s.fill(*["s.a"] * 6, "s.b")
    first, second = c.take(2)
    ok(c.update(metadata=limit(1)))
    c.ack(second, first, body="-NAK")
    assert seqs(fetch(c)) == [1, 7]
    c.ack(first)
    assert seqs(fetch(c)) == [2]
    ok(c.update(metadata=limit(3)))
    assert seqs(fetch(c)) == [3, 4]
    assert ok(c.update(metadata={}))["num_pending"] == 2
    assert seqs(fetch(c)) == [5, 6]
    ok(c.update(metadata=limit(1)))
    ok(c.api("RESET"))
    assert seqs(fetch(c)) == [2, 7]
    assert ok(c.update(filter_subject="s.b"))["num_pending"] == 0


def test_a_long_backlog_of_one_subject_hides_no_other(js):
    s = stream(js)
    c = s.consumer(metadata=limit(1))
    for _ in range(4):
        s.client.pub("s.rare")
        s.client.send("PUB s.stuck 0\r\n\r\n" * 5000)
    ok(s.publish("s.stuck"))
    rare, _ = fetch(c)
    restart(js, signal.SIGINT, s, c)
    for expected in (5002, 10003, 15004):
        c.ack(rare)
        (rare,) = fetch(c)
        assert seqs([rare]) == [expected]
    assert c.info("num_pending", "num_ack_pending") == (20000, 2)
