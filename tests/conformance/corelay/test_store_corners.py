"""Rare meetings of a store's mechanisms: roll-over, indexes, damage and a lack of descriptors."""

import resource
import signal
import struct

from jetstream_helpers import ok, payload, restart, stream
from linux import cpu_share
from wire import eventually

INDEX = 3


def frame(subject, data=b"", reply=""):
    data = data.encode() if isinstance(data, str) else data
    return f"PUB {subject} {reply} {len(data)}\r\n".replace("  ", " ").encode() + data + b"\r\n"


def records(segment):
    """The offset, kind and length of each record."""
    offset = 32
    while any(segment[offset : offset + 16]):
        length = 16 + struct.unpack_from("<I", segment, offset + 8)[0]
        yield offset, segment[offset + 12], length
        offset += length


def segments(server):
    return sorted(path for path in (server.folder / "store").rglob("*") if path.suffix in (".log", ".pack"))


def test_the_message_that_starts_a_segment_keeps_its_subject_though_the_last_one_on_it_has_just_gone(js):
    s = stream(js, retention="workqueue")
    consumer, ack = s.consumer(filter_subject="s.a"), b""
    inbox, sid = s.client.inbox()
    for _ in range(20):
        s.client.send(ack + frame("s.a", b"x" * 20_000, inbox))
        last = ok(s.client.next(sid).json())["seq"]
        assert s.info(subjects_filter=">")["state"]["subjects"] == {"s.a": 1}
        ack = frame(consumer.one().reply)
    s.fill("s.b")
    restart(js, signal.SIGINT, s)
    assert s.stored() == [last, last + 1]


def test_a_subject_whose_message_was_lost_with_its_index_takes_new_ones(js):
    s = stream(js, max_msgs_per_subject=1)
    s.fill("s.other")
    ok(s.publish("s.key", "doomed"))
    first = segments(js)[0]
    for size in (60_000, 200_000, 900_000):
        ok(s.publish("s.big", b"x" * size))
    # A checkpoint covers the message once its first segment has gone.
    eventually(lambda: not first.exists(), 10)
    js.stop(signal.SIGINT)
    for path in [path for path in segments(js) if b"doomed" in path.read_bytes()]:
        data = bytearray(path.read_bytes().replace(b"doomed", b"dOOmed"))
        for offset, kind, _ in list(records(data)):
            data[offset + 17] ^= kind == INDEX
        path.write_bytes(data)
    js.start()
    s.client = js.client()
    for body in ("one", "two"):
        assert payload(s.get(s.publish("s.key", body)["seq"])) == body.encode()
    assert s.info(subjects_filter=">")["state"]["subjects"] == {"s.other": 1, "s.key": 1, "s.big": 1}
    assert s.state("bytes") == sum(30 + len(message["subject"]) + len(payload(message)) for message in s.messages())


def test_a_write_that_is_torn_after_an_index_keeps_the_removals_that_the_index_assumes(js):
    s = stream(js)
    for size in (60_000, 20_000):
        ok(s.publish("s.filler", b"x" * size))
    s.client.send(frame("s.a", "old") + frame("s.filler") * 1021)
    eventually(lambda: s.state("last_seq") == 1024)
    inbox, sid = s.client.inbox()
    delete = frame("$JS.API.STREAM.MSG.DELETE.S", '{"seq":3,"no_erase":true}')
    s.client.send(delete + frame("s.a", "new") + frame("s.filler", b"x" * 1200, inbox))
    ok(s.client.next(sid).json())
    assert js.stop() == 0
    (path,) = (path for path in segments(js) if b"s.anew" in path.read_bytes())
    data = path.read_bytes()
    end = max(offset + length for offset, kind, length in records(data) if kind == INDEX)
    path.write_bytes(data[:end].ljust(len(data), b"\0"))
    js.start()
    s.client = js.client()
    assert s.info(subjects_filter="s.a")["state"]["subjects"] == {"s.a": 1}


def test_a_stream_that_can_make_no_segment_does_not_spin(js):
    s = stream(js, max_msgs=1)
    s.fill("s.a", "s.a")
    limits = resource.prlimit(js.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(js.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    assert "error" in [s.publish("s.a", b"x" * 1000) for _ in range(60)][-1]
    assert cpu_share(js.process.pid, 1.5) < 0.2
    resource.prlimit(js.process.pid, resource.RLIMIT_NOFILE, limits)
    eventually(lambda: "error" not in s.publish("s.a", b"x" * 1000))


def test_a_segment_in_which_nothing_can_be_read_is_left_alone_and_costs_only_its_stream(js):
    s, other = stream(js), stream(js, "T")
    ok(s.publish("s.a", "needle"))
    other.fill("t.a")
    js.stop(signal.SIGINT)
    (path,) = (path for path in segments(js) if b"needle" in path.read_bytes())
    garbage = b"garbage!" * (path.stat().st_size // 8)
    path.write_bytes(garbage)
    js.start()
    other.client = js.client()
    assert (other.client.api("STREAM.NAMES")["streams"], other.stored()) == (["S", "T"], [1])
    assert "offline" in other.client.api("STREAM.INFO.S")["error"]["description"]
    assert path.read_bytes() == garbage
