"""Server-wide limits on memory and disk, and the share of them that max_bytes reserves."""

import signal

import pytest

from jetstream_helpers import Stream, both_storages, error, ok, pick, restart, stream

EXCEEDED = {"memory": (500, 10028), "file": (500, 10047)}
RESERVED = {"memory": "reserved_memory", "file": "reserved_storage"}
LIMIT = 100_000


@pytest.fixture
def small(start, tmp_path):
    limits = f"max_memory_store: {LIMIT}, max_file_store: {LIMIT}"
    return start(config=f'jetstream {{ store_dir: "{tmp_path}/store", {limits} }}')


@both_storages
def test_max_bytes_reserves_its_share_until_it_is_lowered_or_the_stream_deleted(small, storage):
    s = stream(small, storage=storage, max_bytes=60_000)
    other = Stream(s.client, "T")
    assert s.client.api("INFO")[RESERVED[storage]] == 60_000
    assert error(other.create(storage=storage, max_bytes=40_001)) == EXCEEDED[storage]
    ok(other.create(storage=storage, max_bytes=40_000))
    assert error(other.update(max_bytes=40_001)) == EXCEEDED[storage]
    ok(s.update(max_bytes=50_000))
    ok(other.update(max_bytes=50_000))
    ok(s.api("DELETE"))
    assert s.client.api("INFO")[RESERVED[storage]] == 50_000


def test_memory_and_disk_are_reserved_separately_and_a_full_reservation_admits_no_stream(small):
    s = stream(small, storage="memory", max_bytes=LIMIT)
    assert error(Stream(s.client, "T").create(storage="memory")) == EXCEEDED["memory"]
    s.sibling("T", max_bytes=LIMIT)


def test_reservations_and_usage_survive_a_restart(small):
    s = stream(small, max_bytes=60_000)
    s.fill("s.a")
    restart(small, signal.SIGINT, s)
    assert pick(s.client.api("INFO"), "reserved_storage", "storage") == (60_000, s.state("bytes"))
    assert error(Stream(s.client, "T").create(max_bytes=60_000)) == EXCEEDED["file"]


@both_storages
def test_streams_share_the_limit_and_publishing_resumes_when_space_returns(small, storage):
    s, t = stream(small, storage=storage), stream(small, "T", storage=storage)
    for _ in range(6):
        ok(s.publish("s.a", bytes(10_000)))
    acks = [t.publish("t.a", bytes(10_000)) for _ in range(6)]
    stored = sum("error" not in ack for ack in acks)
    # The message that crosses the limit may be the last one in or the first one out.
    assert stored in (3, 4)
    assert {error(ack) for ack in acks[stored:]} == {(503, 10023)}
    ok(s.purge())
    assert t.publish("t.a", bytes(10_000)) == {"stream": "T", "seq": stored + 1}


def test_limits_take_their_short_names_and_units(start, tmp_path):
    server = start(config=f'jetstream {{ store: "{tmp_path}/store", max_mem: 1MB, max_file: 2M }}')
    s = Stream(server.client())
    for storage, limit in [("memory", 1 << 20), ("file", 2_000_000)]:
        assert error(s.create(storage=storage, max_bytes=limit + 1)) == EXCEEDED[storage]
        ok(s.create(storage=storage, max_bytes=limit))
        ok(s.api("DELETE"))
