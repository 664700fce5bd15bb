"""`corelay store check` on a sound store, on each kind of damage, and on what is no store."""

import os
import pty
import struct
import subprocess
from contextlib import suppress

import pytest

from jetstream_helpers import Stream, ok, stream
from linux import peak_memory_mib
from store_helpers import (
    INDEX,
    MESSAGE,
    NOTE,
    REMOVED,
    check,
    check_command,
    find,
    flip,
    overwrite,
    records,
    unpack_small_store,
)

MIB = 1 << 20


@pytest.fixture
def store(tmp_path):
    return unpack_small_store(tmp_path)


@pytest.fixture
def orders(store):
    """Sequences up to 20 are in its packed segment, and those from 61 to 70 in its log."""
    return store / "jetstream/streams/00000001"


def damage_report(directory, name):
    """The lines under the one stream that is damaged."""
    status, output = check(directory)
    assert status == 1 and output.endswith("checked, 1 damaged\n"), output
    (heading,) = [line for line in output.splitlines() if line.endswith(": DAMAGED")]
    assert heading.startswith(f"{name} in streams/")
    return [line.strip() for line in output.splitlines() if line.startswith("  ")]


def refusal(directory):
    status, output = check(directory)
    assert (status, len(output.splitlines())) == (2, 1), output
    assert str(directory) in output
    return output.replace(str(directory), "")


@pytest.mark.parametrize("inner", ["", "jetstream"])
def test_a_sound_store_passes(store, inner):
    status, output = check(store / inner)
    assert status == 0
    assert output.splitlines() == [
        "ORDERS in streams/00000001: ok, 26 messages, last sequence 70",
        "JOBS in streams/00000002: ok, 9 messages, last sequence 52",
        "LATEST in streams/00000003: ok, 16 messages, last sequence 1142",
        "EMPTY in streams/00000004: ok, 0 messages, last sequence 3",
        "4 streams checked, no damage",
    ]


def test_what_a_crash_leaves_is_no_damage_and_stays(store, orders):
    log, _ = find(orders, "*.log", MESSAGE, 70)
    *_, (offset, _, body) = records(log)
    end = offset + 16 + len(body)
    overwrite(log, end, b"half of a record")
    (orders / "checkpoint.tmp").write_bytes(b"draft")
    (orders / "000000000099.pack").write_bytes(b"unfinished")
    (orders.parent / "00000009.tmp").mkdir()
    status, output = check(store)
    assert status == 0
    assert f"{log.name} ends in an unfinished write at byte {end}" in output


@pytest.mark.parametrize("at", [2, 50], ids=["header", "body"])
@pytest.mark.parametrize(("pattern", "seq"), [("*.pack", 5), ("*.log", 63), ("*.log", 70)])
def test_a_damaged_message_is_named_and_is_all_that_a_broker_lacks(store, orders, start, pattern, seq, at):
    path, offset = find(orders, pattern, MESSAGE, seq)
    flip(path, offset + at)
    lines = damage_report(store, "ORDERS")
    assert lines == [f"{path.name} has a damaged record at byte {offset}", f"1 message lost, by sequence: {seq}"]
    stored = Stream(start("-js", "-sd", str(store)).client(), "ORDERS").stored()
    assert seq not in stored and len(stored) == 25


def test_a_damaged_index_costs_no_message(store, orders):
    path, offset = find(orders, "*.pack", INDEX)
    flip(path, offset + 20)
    lines = damage_report(store, "ORDERS")
    assert lines == [f"{path.name} has a damaged index at byte {offset}; a broker rebuilds it"]


def test_a_message_that_is_lost_with_its_index_is_counted(store, orders):
    for path, offset in [find(orders, "*.pack", INDEX), find(orders, "*.pack", MESSAGE, 5)]:
        flip(path, offset + 20)
    assert damage_report(store, "ORDERS")[-1].startswith("1 message lost")


@pytest.mark.parametrize("kind", [REMOVED, NOTE], ids=["removal", "note"])
def test_damage_to_one_of_two_copies_in_the_log_is_reported(store, orders, kind):
    path, offset = find(orders, "*.log", kind)
    flip(path, offset + 16)
    assert damage_report(store, "ORDERS") == [f"{path.name} has a damaged record at byte {offset}"]


@pytest.mark.parametrize("copy", [0, 1])
def test_damage_to_either_copy_of_a_checkpoint_is_reported(store, orders, copy):
    path = orders / "checkpoint"
    flip(path, copy * path.stat().st_size // 2 + 30)
    (line,) = damage_report(store, "ORDERS")
    assert "one of the two copies of its checkpoint" in line


@pytest.mark.parametrize("content", [None, b"", bytes(8192)], ids=["missing", "empty", "zeros"])
def test_a_stream_without_a_checkpoint_is_named_by_its_directory(store, orders, content):
    (orders / "checkpoint").unlink() if content is None else (orders / "checkpoint").write_bytes(content)
    (line,) = damage_report(store, "a stream")
    assert line.startswith("a broker cannot open it")


def test_a_missing_packed_segment_is_named(store, orders):
    path, _ = find(orders, "*.pack", INDEX)
    path.unlink()
    missing, lost = damage_report(store, "ORDERS")
    assert missing == f"{path.name} is missing" and lost.startswith("18 messages lost")


def test_a_missing_log_is_named(store, orders):
    path, _ = find(orders, "*.log", MESSAGE, 70)
    path.unlink()
    assert damage_report(store, "ORDERS")[0] == f"{path.name} is missing"


@pytest.mark.parametrize(("pattern", "seq"), [("*.pack", 19), ("*.log", 69)])
def test_a_truncated_segment_is_damage_not_a_torn_write(store, orders, pattern, seq):
    path, offset = find(orders, pattern, MESSAGE, seq)
    os.truncate(path, offset + 30)
    assert damage_report(store, "ORDERS")[0] == f"{path.name} is cut short at byte {offset + 30}"


@pytest.fixture
def logs(js):
    """The sequences in each segment of a stream that has had no checkpoint since it was made."""
    s = stream(js)
    for _ in range(300):
        ok(s.publish("s.a", bytes(10_000)))
    assert js.stop() == 0
    held = {
        path: [struct.unpack_from("<Q", body)[0] for _, kind, body in records(path) if kind == MESSAGE]
        for path in sorted((js.folder / "store").rglob("*.log"))
    }
    return [(path, seqs) for path, seqs in held.items() if seqs]


@pytest.mark.parametrize("fate", ["missing", "blank"])
def test_a_segment_that_is_lost_from_the_middle_of_the_log_is_named(js, logs, fate):
    _, (path, seqs), _, *_ = logs
    path.unlink() if fate == "missing" else path.write_bytes(bytes(path.stat().st_size))
    lost = f"{len(seqs)} messages lost, by sequence: {seqs[0]}-{seqs[-1]}"
    assert damage_report(js.folder / "store", "S") == [f"{path.name} is {fate}", lost]


def test_a_missing_newest_segment_is_named(js, logs):
    path, _ = logs[-1]
    path.unlink()
    assert damage_report(js.folder / "store", "S")[0] == f"{path.name} is missing"


def test_it_works_on_a_read_only_filesystem(store):
    remount = ["unshare", "-rm", "sh", "-c", 'mount --bind -o ro "$0" "$0" && test ! -w "$0" && exec "$@"', store]
    if subprocess.run([*remount, "true"], capture_output=True).returncode != 0:
        pytest.skip("mounting in a private namespace is not permitted here")
    assert subprocess.run([*remount, *check_command(store)], capture_output=True).returncode == 0


def test_a_terminal_gets_a_progress_bar(store):
    screen, terminal = pty.openpty()
    subprocess.run(
        check_command(store), stdout=terminal, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True
    )
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while chunk := os.read(screen, 4096):
            shown += chunk
    os.close(screen)
    assert b"% " in shown and shown.endswith(b"no damage\r\n")


def test_memory_does_not_follow_the_size_of_a_stream(js):
    s, body = stream(js), os.urandom(MIB // 2)
    for _ in range(600):
        ok(s.publish("s.a", body))
    assert js.stop() == 0
    # A child's own peak starts from what its parent had before the exec, so the kernel is asked while it runs.
    with subprocess.Popen(check_command(js.folder / "store"), stdout=subprocess.DEVNULL) as process:
        peak = 0
        with suppress(AssertionError, OSError):
            while process.poll() is None:
                peak = peak_memory_mib(process.pid)
    assert process.returncode == 0 and 0 < peak < 128


def test_a_store_in_use_is_refused(js):
    js.client()
    assert "a broker has it open" in refusal(js.folder / "store")


def test_what_is_no_store_is_refused_and_none_is_made(tmp_path):
    assert "No such file" in refusal(tmp_path / "absent")
    assert "no store" in refusal(tmp_path)
    assert list(tmp_path.iterdir()) == []
    os.mkfifo(tmp_path / "pipe")
    assert "Not a directory" in refusal(tmp_path / "pipe")


@pytest.mark.parametrize("inner", ["", "jetstream"])
def test_nats_servers_store_is_refused(tmp_path, inner):
    (tmp_path / "jetstream/$G/streams/ORDERS/msgs").mkdir(parents=True)
    assert "nats-server" in refusal(tmp_path / inner)


@pytest.mark.parametrize(
    ("manifest", "words"), [('{"format": 99}', "format 99"), ('{"format": 1}', "format 1"), ("{", "corelay.json")]
)
def test_a_newer_or_unknown_format_is_refused(store, manifest, words):
    (store / "jetstream/corelay.json").write_text(manifest)
    assert words in refusal(store)
