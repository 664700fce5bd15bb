"""Space can always be freed: whatever has filled a disk, what the streams' own rules remove makes room again."""

import json
import os
import random
import resource
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import pytest

from fault_helpers import MIB, broker, first_stall, frame, refused, small_disk
from jetstream_helpers import MS, SECOND, Stream, error, ok, payload, restart, stored_headers, stream
from wire import Client, eventually

DISK_BYTES = 16 * MIB


@pytest.fixture
def disk(tmp_path):
    with small_disk(tmp_path, DISK_BYTES) as disk:
        yield disk


@pytest.fixture
def server(start, disk):
    """Its own limit is beyond the disk's, so that the filesystem is what refuses."""
    return start(config=f'jetstream {{ store_dir: "{disk}/store", max_file_store: 1GB }}')


def leave_free(disk: Path, size: int) -> None:
    """Another program takes the rest."""
    stats = os.statvfs(disk)
    with open(disk / "other", "ab") as file:
        file.write(bytes(max(0, stats.f_bavail * stats.f_frsize - size)))


def fill(client: Client, make: Callable[[int], bytes], batch: int = 20) -> None:
    """Publish until a whole batch is refused."""
    for base in range(0, 1_000_000, batch):
        if len(refused(client, [make(n) for n in range(base, base + batch)])) == batch:
            return
    pytest.fail("no publish was refused")


def listed_state(client: Client, name: str) -> int:
    """A stream answers nothing while it works through what has expired, but a list does not ask it."""
    return client.api("STREAM.LIST")["streams"][0]["state"][name]


def update_patiently(handle: Stream, **changes: int) -> None:
    """The answer waits for all that the new config expires."""
    config, (inbox, sid) = handle.info()["config"] | changes, handle.client.inbox()
    handle.client.pub(f"$JS.API.STREAM.UPDATE.{handle.name}", json.dumps(config), inbox)
    ok(handle.client.next(sid, 60).json())


def long_subject(prefix: str) -> str:
    """It does not compress, and takes most of its message."""
    return f"{prefix}.{os.urandom(200).hex()}"


@pytest.mark.parametrize("size", [100_000, 600_000, 1_000_000])
def test_overwriting_large_values_goes_on_in_a_bucket_of_half_the_disk(server, size):
    s, keys, rng = stream(server, max_msgs_per_subject=1), DISK_BYTES // 2 // size, random.Random(size)
    for number in range(4 * keys):
        key = number if number < keys else rng.randrange(keys)
        assert first_stall(s.client, 1, lambda _, key=key: frame(f"s.{key}", size)) is None
    assert s.state("messages", "last_seq") == (keys, 4 * keys)


def test_a_stream_that_is_a_quarter_subjects_turns_over_within_45_percent_of_the_disk(server):
    """Two checkpoints with those subjects take another 30%, and the margins of so small a disk 12%."""
    s = stream(server, max_bytes=DISK_BYTES * 45 // 100)
    assert first_stall(s.client, 24_000, lambda _: frame(f"s.{os.urandom(100).hex()}", 600)) is None
    assert s.state("bytes") > DISK_BYTES * 0.44


def test_streams_that_share_the_disk_all_turn_over(server):
    handles = [stream(server, f"S{number}", max_bytes=DISK_BYTES // 10) for number in range(4)]
    assert first_stall(handles[0].client, 16_000, lambda n: frame(long_subject(f"s{n % 4}"), 600)) is None
    assert [handle.state("last_seq") for handle in handles] == [4000] * 4


def test_the_payloads_of_a_batch_need_no_room_in_a_checkpoint(server):
    s = stream(server, allow_atomic=True)
    assert first_stall(s.client, 600, lambda _: frame("s.b", 10_000)) is None
    time.sleep(1.5)
    for number in range(1, 6):
        headers = {"Nats-Batch-Id": "b", "Nats-Batch-Sequence": str(number)}
        answer = s.client.request("s.a", bytes(500_000), headers | ({"Nats-Batch-Commit": "1"} if number == 5 else {}))
    assert ok(answer.json())["seq"] == 605


def test_an_idle_stream_gives_up_its_waste_for_one_that_is_refused(server):
    idle, busy = stream(server, "IDLE"), stream(server, "BUSY")
    fill(idle.client, lambda n: frame(f"idle.{n % 5 < 2}", 10_000))
    ok(idle.purge(filter="idle.True"))
    assert first_stall(busy.client, 300, lambda _: frame("busy.a", 10_000)) is None


@pytest.mark.parametrize("is_shared", [False, True], ids=["alone", "with another program"])
def test_expiry_with_markers_frees_a_full_disk(server, disk, is_shared):
    s = stream(server, subject_delete_marker_ttl=600 * SECOND)
    fill(s.client, lambda n: frame(f"s.{n}", 20_000))
    if is_shared:
        leave_free(disk, 0)
    count = s.state("messages")
    ok(s.update(max_age=3 * SECOND, duplicate_window=SECOND))
    eventually(lambda: s.state("first_seq") > count, 15)
    assert s.state("last_seq") == 2 * count, "a marker is missing"
    assert stored_headers(s.get(2 * count))["Nats-Marker-Reason"] == "MaxAge"
    assert first_stall(s.client, 300, lambda _: frame("s.later", 20_000)) is None


def test_expiry_goes_on_when_the_markers_outweigh_the_messages(server, disk):
    s = stream(server, subject_delete_marker_ttl=600 * SECOND)
    assert first_stall(s.client, 10_000, lambda n: frame(f"s.{n}", 1)) is None
    leave_free(disk, 0)
    update_patiently(s, max_age=3 * SECOND, duplicate_window=SECOND)
    eventually(lambda: listed_state(s.client, "first_seq") > 10_000, 30)


@pytest.mark.parametrize("is_shared", [False, True], ids=["alone", "with another program"])
def test_consumers_with_large_progress_leave_room_for_a_purge(server, disk, is_shared):
    """Together they would hold more than the disk has left, so they may be slowed."""
    s, count = stream(server), 20_000
    assert first_stall(s.client, count, lambda _: frame("s.a", 1)) is None
    consumers = [s.consumer(f"C{number}", max_ack_pending=-1, ack_wait=600 * SECOND) for number in range(16)]
    fill(s.client, lambda _: frame("s.b", 10_000))
    if is_shared:
        leave_free(disk, 0)
    reader = server.client()
    for consumer in consumers:
        consumer.client = reader
        consumer.pull(batch=count, expires=500 * MS)
        # Parsing the deliveries would take most of the time.
        tail = b""
        while b"408 Request" not in tail and f".1.{count}.{count}.".encode() not in tail:
            tail = tail[-100:] + reader.sock.recv(MIB)
    ok(s.purge())
    assert first_stall(s.client, 300, lambda _: frame("s.a", 10_000)) is None


def test_a_store_with_no_reserve_and_no_room_for_a_checkpoint_is_freed_by_a_purge(server, disk):
    """A broker of format 2 could leave a store in that state."""
    s = stream(server)
    fill(s.client, lambda _: frame(long_subject("s"), 600), batch=200)
    count = s.state("messages")
    server.stop()
    (disk / "store/jetstream/reserve").unlink()
    (disk / "store/jetstream/corelay.json").write_text('{"format":2}\n')
    leave_free(disk, 0)
    server.start()
    s.client = server.client()
    assert s.state("messages") == count and len(payload(s.get(count))) == 600
    assert error(s.publish("s.a")) == (503, 10077)
    os.truncate(disk / "other", (disk / "other").stat().st_size - MIB // 4)
    ok(s.purge(keep=100))
    assert first_stall(s.client, 300, lambda _: frame("s.a", 10_000)) is None


def test_a_reserve_that_a_copy_has_made_sparse_is_allocated_again(server, disk):
    stream(server).fill("s.a")
    server.stop()
    size = (reserve := disk / "store/jetstream/reserve").stat().st_size
    os.truncate(reserve, 0)
    os.truncate(reserve, 2 * size)
    server.start()
    eventually(lambda: reserve.stat().st_blocks * 512 >= size // 2)


def limit_files(size: int) -> list[str]:
    return ["prlimit", "--core=0", f"--fsize={size}"]


def test_publishes_go_on_under_a_limit_on_the_size_of_files(tmp_path):
    """The limit is below the length of the segment that was active."""
    with broker(tmp_path) as server:
        s = stream(server)
        assert first_stall(s.client, 3, lambda _: frame("s.a", 900_000)) is None
        server.stop()
    with broker(tmp_path, wrapper=limit_files(MIB // 2)) as server:
        s.client = server.client()
        assert first_stall(s.client, 100, lambda _: frame("s.a", 50_000)) is None
        too_large = s.publish("s.a", bytes(MIB // 2))
        assert error(too_large) == (503, 10077) and "File too large" in too_large["error"]["description"]
        restart(server, signal.SIGKILL, s)
        assert [len(payload(stored)) for stored in s.messages()] == [900_000] * 3 + [50_000] * 100


def test_subjects_that_outgrow_the_limit_on_files_are_refused_until_a_purge(tmp_path):
    with broker(tmp_path, wrapper=limit_files(MIB)) as server:
        s = stream(server)
        fill(s.client, lambda _: frame(long_subject("s"), 1), batch=200)
        ok(s.purge(keep=10))
        assert first_stall(s.client, 500, lambda _: frame(long_subject("s"), 1)) is None


def test_a_tool_whose_output_passes_the_limit_on_files_ends_by_itself(tmp_path):
    with broker(tmp_path) as server:
        stream(server).fill("s.a")
        server.stop()
    with open(tmp_path / "report", "wb") as report:
        command = [*limit_files(10), os.environ["SERVER_BIN"], "store", "check", tmp_path / "store"]
        assert subprocess.run(command, stdout=report, stderr=report).returncode in (0, 1, 2)


def test_running_out_of_descriptors_costs_no_marker(tmp_path):
    with broker(tmp_path) as server:
        s = stream(server, subject_delete_marker_ttl=600 * SECOND)
        assert first_stall(s.client, 3000, lambda n: frame(f"s.{n}", 1)) is None
        time.sleep(3)
        update_patiently(s, max_age=6 * SECOND, duplicate_window=SECOND)
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        time.sleep(8)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limits)
        eventually(lambda: listed_state(s.client, "last_seq") == 6000, 30)


def test_running_out_of_descriptors_stops_no_stream(tmp_path):
    with broker(tmp_path) as server:
        s, doomed = stream(server), stream(server, "DOOMED")
        s.fill("s.a")
        limits = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (3, limits[1]))
        assert "Too many open files" in s.publish("s.a", bytes(200_000))["error"]["description"]
        assert error(s.client.api("STREAM.CREATE.T", {"name": "T"}))
        ok(doomed.api("DELETE"))
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limits)
        time.sleep(0.2)
        assert ok(s.publish("s.a", bytes(200_000)))["seq"] == 2
        s.sibling("T")
        assert "[ERR]" not in server.log
