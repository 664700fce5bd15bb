"""A reader that is far behind is paced by its connection, never cut off by its own backlog."""

import socket
import threading
import time

import pytest

from jetstream_helpers import Consumer, meta, ok, receive, seqs, stream

COUNT, SIZE = 768, 32 * 1024  # 24 times max_pending.


@pytest.fixture
def behind(start):
    """A broker with a long backlog in stream "S", and a reader whose socket holds little."""
    server = start(config="max_payload: 64KB\nmax_pending: 1MB", jetstream=True)
    s, reader = stream(server), server.client()
    reader.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    for _ in range(COUNT):
        ok(s.publish("s.a", bytes(SIZE)))
    return s, reader


def read_slowly(reader, count):
    """The consumer and stream sequence of the next `count` deliveries, read with pauses."""
    deliveries = []
    for index in range(count):
        if index % 256 == 0:
            time.sleep(0.3)
        msg = reader.next()
        assert len(msg.data) == SIZE
        deliveries.append((meta(msg).consumer, meta(msg).stream_seq))
    reader.flush()
    return deliveries


@pytest.mark.parametrize("group", ["", "workers"], ids=["plain", "group"])
def test_a_push_reader_without_flow_control(behind, group):
    s, reader = behind
    reader.sub("out", group)
    s.consumer(deliver_subject="out", deliver_group=group, ack_policy="none")
    assert read_slowly(reader, COUNT) == [("C", seq) for seq in range(1, COUNT + 1)]


def test_a_pull_reader_that_asks_for_everything(behind):
    s, reader = behind
    s.consumer(max_ack_pending=-1)
    Consumer(reader).pull(batch=COUNT)
    assert read_slowly(reader, COUNT) == [("C", seq) for seq in range(1, COUNT + 1)]


def test_one_connection_that_reads_from_several_consumers(behind):
    s, reader = behind
    reader.sub("out")
    for name in "ABC":
        s.consumer(name, deliver_subject="out", ack_policy="none")
    deliveries = read_slowly(reader, 3 * COUNT)
    for name in "ABC":
        assert [seq for consumer, seq in deliveries if consumer == name] == list(range(1, COUNT + 1))


def test_a_stalled_reader_holds_up_neither_the_stream_nor_its_other_readers(behind):
    s, stalled = behind
    stalled.sub("out")
    s.consumer("STALLED", deliver_subject="out", ack_policy="none")
    assert s.publish("s.a", bytes(SIZE))["seq"] == COUNT + 1
    assert seqs(s.consumer(ack_policy="none").take(COUNT + 1)) == list(range(1, COUNT + 2))
    assert read_slowly(stalled, COUNT + 1)[-1] == ("STALLED", COUNT + 1)


def test_a_paused_reader_is_not_cut_off_because_somebody_overhears_it(start):
    js = start(jetstream=True, config="max_pending: 8MB")
    s = stream(js, storage="memory")
    for _ in range(400):
        ok(s.publish("s.a", b"x" * 100_000))
    reader, spy = js.client(), js.client()
    sid = reader.sub("out.a")
    spy.sub("out.>")
    listening = threading.Thread(target=spy.drain, kwargs={"quiet": 1})
    listening.start()
    s.consumer(deliver_subject="out.a", ack_policy="none")
    time.sleep(1.5)
    try:
        assert seqs(receive(reader, sid, 400)) == list(range(1, 401))
    finally:
        listening.join()
