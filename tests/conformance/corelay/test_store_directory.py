"""The store directory: who may open it, what stays inside it, and the space that it takes."""

import random
import re
import signal
from collections import Counter
from contextlib import suppress

import pytest

from jetstream_helpers import Stream, error, ok, payload, restart, stream
from wire import eventually

MIB = 1 << 20
SEGMENT = 64 * MIB
BODY = random.Random(0).randbytes(MIB // 2)


def contents(folder):
    """Every path under `folder`, with a file's bytes and the time of its last change."""
    return {path: path.is_file() and (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def disk_used(server):
    used = 0
    for path in (server.folder / "store").rglob("*"):
        with suppress(FileNotFoundError):
            used += path.stat().st_blocks * 512
    return used


@pytest.fixture
def refusal(failed_start):
    """`refusal(store)` is the one line with which a broker refuses that directory, having changed nothing in it."""

    def refusal(store):
        before = contents(store)
        status, lines = failed_start("-js", "-sd", str(store))
        assert (status, len(lines)) == (1, 1), lines
        assert str(store) in lines[0]
        assert contents(store) == before
        return lines[0].replace(str(store), "")

    return refusal


def test_a_directory_that_another_broker_has_open_is_refused(js, refusal):
    s = stream(js, storage="memory")  # Nothing that the first broker might be writing meanwhile.
    line = refusal(js.folder / "store")
    assert "another" in line or "in use" in line
    assert s.publish("s.a")["seq"] == 1


def test_a_directory_with_nats_servers_data_is_refused(tmp_path, refusal):
    folder = tmp_path / "store/jetstream/$G/streams/ORDERS"
    (folder / "msgs").mkdir(parents=True)
    (folder / "meta.inf").write_text('{"Created":"2025-01-01T00:00:00Z","name":"ORDERS","storage":"file"}')
    (folder / "meta.sum").write_text("0123456789abcdef")
    (folder / "msgs/1.blk").write_bytes(bytes(range(64)))
    assert "nats-server" in refusal(tmp_path / "store")


def test_a_directory_in_a_newer_format_is_refused(js, refusal):
    stream(js).fill("s.a")
    assert js.stop() == 0
    (js.folder / "store/jetstream/corelay.json").write_text('{"format": 99}')
    line = refusal(js.folder / "store")
    assert "format" in line and "99" in line


def test_no_name_reaches_outside_the_store_or_replaces_its_files(js, tmp_path):
    def outside():
        return {path for path in tmp_path.rglob("*") if js.folder / "store/jetstream" not in path.parents}

    s, before = stream(js), outside()
    for name in ["..", "../../escaped", f"{tmp_path}/escaped", "a/b", "..\\escaped", "corelay.json", "a\0b", ""]:
        assert error(s.client.api("STREAM.CREATE.T", {"name": name})), name
        if name:
            assert error(s.client.api("CONSUMER.CREATE.S", {"stream_name": "S", "config": {"name": name}})), name
    for name in ["/escaped", "a/b", "a\\b"]:
        assert error(Stream(s.client, name).create()) == (400, 10128)
    odd = [Stream(s.client, name) for name in ["%2E%2E%2Fescaped", "~", "$G", "-rf", "s", "é" * 127, "%" * 255]]
    for number, handle in enumerate(odd):
        ok(handle.create(subjects=[f"odd.{number}"]))
        ok(handle.publish(f"odd.{number}", handle.name))
    restart(js, signal.SIGKILL, s, *odd)
    for handle in odd:
        assert payload(handle.get(1)).decode() == handle.name
        ok(handle.api("DELETE"))
    assert (outside(), s.client.api("STREAM.NAMES")["streams"]) == (before, ["S"])


def test_a_store_written_with_four_shards_opens_whole_with_one_and_with_three(start, monkeypatch):
    monkeypatch.setenv("CORELAY_SHARDS", "4")
    server = start(jetstream=True)
    streams = [stream(server, f"s{number}") for number in range(8)]
    consumers = [s.consumer() for s in streams]
    for seq, (shards, how) in enumerate([("1", signal.SIGINT), ("3", signal.SIGKILL), ("4", signal.SIGKILL)], 1):
        for s, consumer in zip(streams, consumers, strict=True):
            assert s.publish_id(f"{s.name}.a", str(seq), s.name) == {"stream": s.name, "seq": seq}
            consumer.ack(consumer.one())
        before = [s.messages() for s in streams]
        monkeypatch.setenv("CORELAY_SHARDS", shards)
        restart(server, how, *streams, *consumers)
        assert [s.messages() for s in streams] == before
        assert [consumer.position("ack_floor") for consumer in consumers] == [(seq, seq)] * 8
        assert all(s.publish_id(f"{s.name}.a", "1")["duplicate"] for s in streams)


def test_eight_streams_use_all_of_four_shards_after_a_restart_too(start, monkeypatch):
    def streams_per_shard(log_offset):
        places = dict(re.findall(r"Stream '(\w+)' is on shard (\d+)", server.log[log_offset:]))
        return len(places) == 8 and sorted(Counter(places.values()).values())

    monkeypatch.setenv("CORELAY_SHARDS", "4")
    server = start("-D", jetstream=True)
    client = server.client()
    for number in range(8):
        ok(Stream(client, f"S{number}").create())
    assert eventually(lambda: streams_per_shard(0)) == [2] * 4
    server.stop()
    log_offset = len(server.log)
    server.start()
    assert eventually(lambda: streams_per_shard(log_offset)) == [2] * 4


@pytest.mark.parametrize(("verb", "left"), [("PURGE", SEGMENT + 16 * MIB), ("DELETE", 16 * MIB)])
def test_purging_or_deleting_a_stream_gives_its_space_back(js, verb, left):
    s = stream(js)
    for _ in range(150 * MIB // len(BODY)):
        ok(s.publish("s.a", BODY))
    assert disk_used(js) >= 150 * MIB
    ok(s.api(verb))
    eventually(lambda: disk_used(js) < left, 20)


def test_one_old_message_does_not_pin_the_space_of_a_work_queues_finished_jobs(js):
    s = stream(js, retention="workqueue")
    ok(s.publish("s.forgotten", "old"))
    worker, jobs = s.consumer(filter_subject="s.job"), 270 * MIB // len(BODY)
    for _ in range(jobs):
        ok(s.publish("s.job", BODY))
        worker.ack(worker.one())
    eventually(lambda: disk_used(js) < 2 * SEGMENT + 16 * MIB, 20)
    restart(js, signal.SIGKILL, s, worker)
    assert (s.span(), payload(s.get(1))) == ((1, 1, jobs + 1), b"old")
    assert worker.info("num_pending", "num_ack_pending") == (0, 0)
