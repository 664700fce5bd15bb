"""What was confirmed is still so after a kill, with no time to settle, and after damage to the log's tail."""

import itertools
import os
import random
import shutil
import signal
from contextlib import suppress

import pytest

from jetstream_helpers import Stream, backlog, meta, ok, payload, pick, restart, seqs, stream
from store_helpers import check, overwrite
from wire import eventually


def fill_randomly(s, count):
    """Stores bodies that can be found on disk, and returns them by sequence."""
    sent = {seq: random.Random(seq).randbytes(300) for seq in range(1, count + 1)}
    for body in sent.values():
        ok(s.publish("s.a", body))
    return sent


def held(s):
    return {stored["seq"]: payload(stored) for stored in s.messages()}


def files_with(server, needle):
    return [path for path in (server.folder / "store").rglob("*") if path.is_file() and needle in path.read_bytes()]


def test_confirmed_acks_survive(js):
    _, consumer = backlog(js, 5)
    first, second, _, fourth = consumer.take(4)
    consumer.ack(first, fourth)
    consumer.ack(second, body="+TERM")
    restart(js, signal.SIGKILL, consumer)
    assert consumer.position("ack_floor") == (2, 2)
    # Whether message 3 counts as delivered is open, but it is still owed.
    assert sum(consumer.info("num_ack_pending", "num_pending")) == 2
    assert set(seqs(consumer.available())) - {3} == {5}


@pytest.mark.parametrize("retention", ["interest", "workqueue"])
def test_a_message_that_a_confirmed_ack_removed_stays_gone(js, retention):
    s = stream(js, retention=retention)
    consumer = s.consumer()
    s.fill(*["s.a"] * 3)
    consumer.ack(consumer.take(3)[1])
    restart(js, signal.SIGKILL, s)
    assert s.stored() == [1, 3]


def test_each_confirmed_change_survives(js):
    s, consumer = backlog(js, 6)
    for change, holds in [
        (lambda: s.remove(3), lambda: s.stored() == [1, 2, 4, 5, 6]),
        (lambda: s.purge(seq=2), lambda: s.stored() == [2, 4, 5, 6]),
        (lambda: s.update(max_msgs=2), lambda: s.stored() == [5, 6]),
        (lambda: consumer.update(max_deliver=3), lambda: consumer.info("config")["max_deliver"] == 3),
        (lambda: consumer.api("DELETE"), lambda: s.consumer_names() == []),
        (lambda: s.try_consumer("D"), lambda: s.consumer_names() == ["D"]),
        (lambda: s.api("DELETE"), lambda: s.client.api("INFO")["streams"] == 0),
        (lambda: s.create(), lambda: s.span() == (0, 0, 0)),
    ]:
        ok(change())
        restart(js, signal.SIGKILL, s, consumer)
        assert holds()


@pytest.mark.parametrize("limit", [{"max_msgs": 2}, {"max_bytes": 70}, {"max_msgs_per_subject": 2}], ids=str)
def test_evicted_messages_stay_gone_when_the_limit_was_lifted_since(js, limit):
    s = stream(js, **limit)
    s.fill(*["s.a"] * 5)
    ok(s.update(**dict.fromkeys(limit, -1)))
    restart(js, signal.SIGKILL, s)
    assert s.stored() == [4, 5]


def test_ids_survive_although_their_messages_are_gone(js):
    s, unwanted = stream(js, max_msgs=2), stream(js, "I", retention="interest")
    names = ["evicted", "erased", "purged"]
    for name in names:
        ok(s.publish_id("s.a", name))
    ok(unwanted.publish_id("i.a", "never stored"))
    ok(s.api("MSG.DELETE", {"seq": 2}))
    ok(s.purge())
    for _ in range(2):
        restart(js, signal.SIGKILL, s, unwanted)
        assert [pick(s.publish_id("s.a", name), "seq", "duplicate") for name in names] == [(n, True) for n in (1, 2, 3)]
        assert unwanted.publish_id("i.a", "never stored")["duplicate"] is True


@pytest.mark.parametrize("seq", [1, 3, 5], ids=["first", "middle", "last"])
def test_an_erased_message_is_in_no_file_once_confirmed_and_its_neighbours_survive(js, seq):
    s = stream(js)
    sent = fill_randomly(s, 5)
    erased = sent.pop(seq)
    assert files_with(js, erased)
    ok(s.api("MSG.DELETE", {"seq": seq}))
    js.stop(signal.SIGKILL)
    assert [files_with(js, erased[start : start + 20]) for start in (0, 140, 280)] == [[]] * 3
    js.start()
    s.client = js.client()
    assert (held(s), s.publish("s.a")["seq"]) == (sent, 6)


def newest_segment(js, needle):
    """Kills the broker once its segment has all that its journal had."""
    restart(js, signal.SIGKILL)
    js.stop(signal.SIGKILL)
    (segment,) = [path for path in files_with(js, needle) if path.suffix == ".log"]
    return segment


@pytest.mark.parametrize("damage", ["garbage after the records", "garbage after the file"])
def test_a_torn_tail_is_trimmed_and_the_log_goes_on(js, damage):
    s = stream(js)
    sent = fill_randomly(s, 10)
    segment = newest_segment(js, sent[10])
    data = segment.read_bytes()
    # A segment is allocated ahead, as zeros.
    offset = len(data) if damage == "garbage after the file" else len(data.rstrip(b"\0"))
    overwrite(segment, offset, random.Random(0).randbytes(777))
    js.start()
    s.client = js.client()
    assert held(s) == sent
    assert ok(s.publish("s.a", "after"))["seq"] == 11
    restart(js, signal.SIGKILL, s)
    assert held(s) == sent | {11: b"after"}


@pytest.mark.parametrize("kept", ["part of a message", "whole pages", "nothing"])
def test_a_newest_segment_that_is_cut_short_is_damage_and_no_sequence_is_issued_again(js, kept):
    s = stream(js)
    sent = fill_randomly(s, 20)
    segment = newest_segment(js, sent[20])
    data = segment.read_bytes()
    length = {"part of a message": data.index(sent[20]) + 100, "whole pages": 4096, "nothing": 0}[kept]
    os.truncate(segment, length)
    status, output = check(js.folder / "store")
    assert status == 1 and f"{segment.name} is cut short at byte {length}" in output
    js.start()
    s.client = js.client()
    assert "cut short" in s.publish("s.a")["error"]["description"] and "cut short" in js.log
    assert js.stop() == 0
    segment.write_bytes(data)
    js.start()
    s.client = js.client()
    assert (held(s), s.publish("s.a")["seq"]) == (sent, 21)


def test_streams_that_shared_a_journal_open_whole_on_another_number_of_shards(start, tmp_path):
    store = ("-js", "-sd", str(tmp_path / "shared"))
    server = start(*store, "--shards", "3")
    streams = [stream(server, f"S{number}") for number in range(12)]
    for round_ in range(30):
        for s in streams:
            ok(s.publish(f"{s.name.lower()}.a", f"{s.name} {round_}"))
    server.stop(signal.SIGKILL)
    assert len(list((tmp_path / "shared/jetstream").glob("journal-*"))) == 3
    status, output = check(tmp_path / "shared")
    assert (status, output.count("ok, 30 messages")) == (0, 12)
    server = start(*store, "--shards", "2")
    for s in streams:
        s.client = server.client()
        assert list(held(s).values()) == [f"{s.name} {round_}".encode() for round_ in range(30)]
        s.fill(*[f"{s.name.lower()}.a"] * 5)
    assert server.stop() == 0
    assert not list((tmp_path / "shared/jetstream").glob("journal-*"))


@pytest.mark.parametrize("loses_drafts", [False, True])
def test_a_burst_of_creations_and_deletions_survives_a_kill(js, loses_drafts):
    client, folder = js.client(), js.folder / "store/jetstream/streams"
    streams = [Stream(client, f"S{number:03}") for number in range(120)]
    for s in streams:
        ok(s.create(subjects=[f"{s.name.lower()}.>"]))
        ok(s.publish(f"{s.name.lower()}.a", s.name))
    for s in streams[-4:]:
        ok(s.api("DELETE"))
    js.stop(signal.SIGKILL)
    if loses_drafts:
        # A power cut may take all that has not been synced.
        for draft in folder.glob("*.new"):
            shutil.rmtree(draft)
    status, output = check(js.folder / "store")
    assert (status, output.count("ok, 1 message")) == (0, 116)
    js.start()
    client = js.client()
    assert client.api("STREAM.NAMES")["streams"] == [s.name for s in streams[:-4]]
    assert all(held(Stream(client, s.name)) == {1: s.name.encode()} for s in streams[:-4])
    assert sorted(path.name for path in folder.iterdir()) == [f"{number:08}" for number in range(1, 117)]


def test_a_burst_of_creations_and_deletions_leaves_only_plain_directories(js):
    client, folder = js.client(), js.folder / "store/jetstream/streams"
    streams = [Stream(client, f"S{number}") for number in range(120)]
    for s in streams:
        ok(s.create(subjects=[f"{s.name.lower()}.>"]))
    ok(streams[-1].api("DELETE"))
    eventually(lambda: sorted(os.listdir(folder)) == [f"{number:08}" for number in range(1, 120)], 20)


def test_the_messages_of_a_deleted_stream_leave_the_journal(js):
    s, other = stream(js), stream(js, "OTHER")
    sent = fill_randomly(s, 20)
    other.fill("other.a")
    ok(s.api("DELETE"))

    def is_gone():
        with suppress(FileNotFoundError):
            return not files_with(js, sent[20])

    eventually(is_gone)
    restart(js, signal.SIGKILL, other)
    assert other.stored() == [1]


@pytest.mark.parametrize("sync_interval", ["always", '"2m"'])
def test_kills_under_load_lose_nothing_acknowledged(start, tmp_path, sync_interval):
    server = start(config=f'jetstream {{ store_dir: "{tmp_path}/store", sync_interval: {sync_interval} }}')
    s, rng, acknowledged = stream(server), random.Random(9), {}

    def body(number):
        return random.Random(number).randbytes(1 + number % 3000)

    def note(ack):
        seq = ok(ack.json())["seq"]
        assert seq not in acknowledged, "a sequence was issued twice"
        acknowledged[seq] = body(int(ack.subject.removeprefix("ack.")))

    numbers = itertools.count()
    for _ in range(5):
        s.client.sub("ack.*")
        # 200 publishes stay in flight until the kill.
        for index in range(rng.randrange(300, 900)):
            number = next(numbers)
            s.client.pub("s.a", body(number), f"ack.{number}")
            if index >= 200:
                note(s.client.next())
        server.stop(signal.SIGKILL)
        with suppress(EOFError, ConnectionError):
            while True:
                note(s.client.next())
        server.start()
        s.client = server.client()
    count, first, last = s.span()
    assert (first, last) == (1, count)
    stored = {meta(msg).stream_seq: msg.data for msg in s.consumer(ack_policy="none").take(count)}
    assert [seq for seq, data in acknowledged.items() if stored.get(seq) != data] == []
