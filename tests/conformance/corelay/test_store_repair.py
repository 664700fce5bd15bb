"""`corelay store repair` on each way in which a stream fails to open, and on what it must refuse."""

import json
import os
import struct
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pytest

from jetstream_helpers import Consumer, Stream, ok, payload, seqs, stream
from linux import peak_memory_mib
from store_helpers import MESSAGE, NOTE, REMOVED, check, contents, find, flip, overwrite, records, unpack_small_store
from wire import Client, Server, eventually

MIB = 1 << 20
SKIPPED = 1_000_000_000


def command(old: Path, new: Path, *flags: str) -> list[str]:
    return [os.environ["SERVER_BIN"], "store", "repair", str(old), str(new), *flags]


def run(old: Path, new: Path, *flags: str) -> tuple[int, str]:
    """The exit status and the output of a repair, which must not change the old store."""
    before = contents(old)
    result = subprocess.run(command(old, new, *flags), capture_output=True, text=True, timeout=120)
    assert contents(old) == before
    return result.returncode, result.stdout + result.stderr


@pytest.fixture
def repair(start, tmp_path):
    """Repairs a store, checks the new one and serves it. Gives the report and a client."""

    def repair(old: Path, *flags: str, status: int = 1) -> tuple[str, Client]:
        new = tmp_path / "new"
        outcome, report = run(old, new, *flags)
        assert outcome == status, report
        assert check(new)[0] == 0
        return report, start("-js", "-sd", str(new)).client()

    return repair


@pytest.fixture
def store(tmp_path):
    return unpack_small_store(tmp_path)


def folder_of(server: Server, number: int = 1) -> Path:
    return server.folder / f"store/jetstream/streams/{number:08}"


def logs(folder: Path) -> list[tuple[Path, list[int]]]:
    """The sequences in each log that has any."""
    held = [
        (path, [struct.unpack_from("<Q", body)[0] for _, kind, body in records(path) if kind == MESSAGE])
        for path in sorted(folder.glob("*.log"))
    ]
    return [(path, its_seqs) for path, its_seqs in held if its_seqs]


def ruin(path: Path) -> None:
    path.write_bytes(b"\x5a" * path.stat().st_size)


def spoil_both_copies(checkpoint: Path) -> None:
    """The seed is lost, and the notes after it are not."""
    for start in (0, checkpoint.stat().st_size // 2):
        flip(checkpoint, start + 10)


def everything(client: Client) -> dict[str, object]:
    handles = [Stream(client, name) for name in ok(client.api("STREAM.NAMES"))["streams"]]
    return {it.name: (it.info()["config"], it.messages(), it.state("last_seq"), it.consumer_names()) for it in handles}


@pytest.mark.parametrize("manifest", ["kept", "lost"])
def test_a_sound_store_comes_along_whole(store, repair, start, manifest):
    text = (store / "jetstream/corelay.json").read_text()
    if manifest == "lost":
        (store / "jetstream/corelay.json").unlink()
    report, client = repair(store, status=0)
    assert "4 streams copied whole and 0 damaged" in report
    (store / "jetstream/corelay.json").write_text(text)
    assert everything(client) == everything(start("-js", "-sd", str(store)).client())


def test_a_stream_that_opens_loses_just_what_a_broker_would(store, repair, start):
    orders = store / "jetstream/streams/00000001"
    for path, offset in [find(orders, "*.pack", MESSAGE, 5), find(orders, "*.log", MESSAGE, 63)]:
        flip(path, offset + 50)
    report, client = repair(store)
    assert "2 messages lost, by sequence: 5, 63" in report and "may have returned" not in report
    assert everything(client) == everything(start("-js", "-sd", str(store)).client())


@pytest.fixture
def busy(js):
    """A stopped broker whose stream has several logs, a removal, ids and a consumer, and only its first checkpoint."""
    s = stream(js, max_msgs=1000, description="mine")
    reader = s.consumer()
    for number in range(1, 101):
        ok(s.publish_id("s.a", f"id{number}", str(number).ljust(10_000)))
        if number == 3:
            reader.ack(*reader.take(2))
            ok(s.remove(3))
    assert js.stop() == 0
    assert len(logs(folder_of(js))) >= 3
    return js


@pytest.mark.parametrize("fate", [Path.unlink, ruin, spoil_both_copies])
def test_without_its_checkpoint_a_stream_keeps_all_that_its_logs_say(busy, repair, fate):
    fate(folder_of(busy) / "checkpoint")
    (busy.folder / "store/jetstream/names.json").unlink(missing_ok=True)
    first, *_ = logs(folder_of(busy))[0]
    overwrite(first, 0, bytes(32))
    report, client = repair(busy.folder / "store")
    s = Stream(client, "S" if fate is spoil_both_copies else "RECOVERED_1")
    assert s.stored() == [1, 2, *range(4, 101)] and payload(s.get(100)).strip() == b"100"
    assert "may have returned" not in report and "messages lost" not in report
    assert seqs([Consumer(client, s.name).one()]) == [4]
    if fate is spoil_both_copies:
        assert "comes from the damaged checkpoint" in report and s.info()["config"]["description"] == "mine"
    else:
        assert "its config is lost" in report and s.info()["config"]["max_msgs"] == -1
        ok(s.update(subjects=["s.>"]))
    assert s.publish_id("s.a", "id3")["duplicate"]
    assert s.publish("s.a", "x", {"Nats-Expected-Last-Msg-Id": "id100"})["seq"] == 101


def test_a_stream_whose_config_is_lost_keeps_the_name_and_subjects_that_the_store_lists(js, repair):
    stream(js, max_msgs=5).fill("s.a")
    names = js.folder / "store/jetstream/names.json"
    eventually(lambda: names.exists() and "s.>" in names.read_text())
    assert js.stop() == 0
    ruin(folder_of(js) / "checkpoint")
    report, client = repair(js.folder / "store")
    assert "its config is lost" in report and Stream(client).publish("s.a") == {"stream": "S", "seq": 2}


def test_a_lost_config_can_be_given(busy, repair, tmp_path):
    (folder_of(busy) / "checkpoint").unlink()
    (file := tmp_path / "info.json").write_text(json.dumps({"config": {"name": "S", "subjects": ["s.*"]}}))
    _, client = repair(busy.folder / "store", "--config", f"1={file}")
    assert Stream(client).publish("s.a")["seq"] == 101


def cut_short(path: Path) -> None:
    os.truncate(path, 40)


@pytest.mark.parametrize("fate", [Path.unlink, ruin, cut_short])
@pytest.mark.parametrize("checkpoint", [None, spoil_both_copies], ids=["checkpoint", "no checkpoint"])
def test_no_sequence_of_a_lost_newest_segment_is_issued_again(busy, repair, fate, checkpoint):
    path, (first_lost, *_) = logs(folder_of(busy))[-1]
    fate(path)
    if checkpoint:
        checkpoint(folder_of(busy) / "checkpoint")
    report, client = repair(busy.folder / "store")
    s = Stream(client)
    assert f"any messages after sequence {first_lost - 1} are lost" in report
    assert s.stored() == [1, 2, *range(4, first_lost)]
    assert s.publish_id("s.a", "id100")["seq"] == first_lost + SKIPPED


@pytest.mark.parametrize("fate", [Path.unlink, ruin])
@pytest.mark.parametrize("which", [0, 1], ids=["active at the checkpoint", "later"])
def test_a_lost_segment_costs_its_own_messages_and_says_what_it_may_have_recorded(busy, repair, fate, which):
    path, lost = logs(folder_of(busy))[which]
    # Which segment has the removal depends on how soon the journal was there.
    removed = [] if any(kind == REMOVED for _, kind, _ in records(path)) else [3]
    fate(path)
    report, client = repair(busy.folder / "store")
    s = Stream(client)
    assert f"messages lost, by sequence: {lost[0]}-{lost[-1]}" in report
    assert ("may have returned" in report) == bool(which)
    assert s.stored() == [seq for seq in range(1, 101) if seq not in [*removed, *lost]]
    assert s.publish_id("s.a", f"id{lost[-1]}")["seq"] == 101


@pytest.mark.parametrize(("compression", "pattern"), [("none", "*.pack"), ("s2", "*.zpack")])
def test_packs_are_salvaged_without_a_checkpoint(js, repair, compression, pattern):
    s = stream(js, compression=compression)
    for number in range(1, 201):
        ok(s.publish("s.keep" if number % 5 == 0 else "s.drop", str(number).ljust(10_000)))
    ok(s.purge(filter="s.drop"))
    folder = folder_of(js)
    eventually(lambda: list(folder.glob(pattern)) and not (folder / "000000000001.log").exists(), 20)
    ok(s.remove(5))
    kept = s.messages()
    assert js.stop() == 0
    (folder / "checkpoint").unlink()
    (js.folder / "store/jetstream/names.json").unlink(missing_ok=True)
    for pack in folder.glob(pattern):
        overwrite(pack, 4096 if compression == "s2" else 0, bytes(32))
    report, client = repair(js.folder / "store")
    salvaged = Stream(client, "RECOVERED_1")
    assert "may have returned" in report
    found = salvaged.messages()
    assert [it for it in found if it["subject"] == "s.keep"] == kept
    assert salvaged.publish("RECOVERED_1")["seq"] > 200


def test_an_index_names_the_messages_that_a_pack_has_lost(store, repair):
    orders = store / "jetstream/streams/00000001"
    path, offset = find(orders, "*.pack", MESSAGE, 5)
    flip(path, offset + 50)
    spoil_both_copies(orders / "checkpoint")
    report, client = repair(store)
    assert "1 message lost, by sequence: 5\n" in report
    assert Stream(client, "ORDERS").state("last_seq") == 70


def test_a_rollup_removes_again_what_a_lost_log_said_it_had(js, repair):
    s = stream(js, allow_rollup_hdrs=True)
    s.fill("s.key", "s.other")
    ok(s.publish("s.key", "new", {"Nats-Rollup": "sub"}))
    assert js.stop() == 0
    ((log, _),) = logs(folder_of(js))
    for offset, kind, _ in list(records(log)):
        if kind in (REMOVED, NOTE):
            flip(log, offset + 16)
    _, client = repair(js.folder / "store")
    assert Stream(client).stored() == [2, 3]


def test_a_rollup_that_a_copy_did_not_obey_removes_nothing_in_a_repair(js, repair):
    s = stream(js, allow_rollup_hdrs=True)
    t = s.sibling("T", subjects=["t"], sources=[{"name": "S"}])
    t.fill("t", "t")
    ok(s.publish("s.a", "x", {"Nats-Rollup": "all"}))
    eventually(lambda: t.state("messages") == 3)
    ok(t.update(allow_rollup_hdrs=True))
    t.fill("t", "t")
    assert js.stop() == 0
    log, offset = find(folder_of(js, 2), "*.log", MESSAGE, 4)
    flip(log, offset + 20)
    _, client = repair(js.folder / "store")
    assert Stream(client, "T").stored() == [1, 2, 3, 5]


def test_a_salvaged_stream_gives_way_to_one_that_was_made_in_its_place(js, repair, tmp_path):
    stream(js).fill("s.old")
    assert js.stop() == 0
    folder_of(js).rename(tmp_path / "aside")
    js.start()
    stream(js).fill("s.new")
    assert js.stop() == 0
    (tmp_path / "aside").rename(folder_of(js, 7))
    spoil_both_copies(folder_of(js, 7) / "checkpoint")
    report, client = repair(js.folder / "store")
    assert "renamed" in report
    assert [Stream(client, name).get(1)["subject"] for name in ("S", "RECOVERED_7")] == ["s.new", "s.old"]


def test_a_subject_with_a_carriage_return_is_salvaged(js, repair):
    s = stream(js)
    s.client.send(b"PUB s.a\rb 1\r\nx\r\n")
    s.fill("s.a", "s.a")
    assert js.stop() == 0
    log, offset = find(folder_of(js), "*.log", MESSAGE, 2)
    flip(log, offset + 20)
    _, client = repair(js.folder / "store")
    assert [it["subject"] for it in Stream(client).messages()] == ["s.a\rb", "s.a"]


def test_the_later_of_two_namesakes_keeps_the_name_if_it_opened(js, repair, tmp_path):
    stream(js).fill("s.old")
    assert js.stop() == 0
    folder_of(js).rename(tmp_path / "aside")
    js.start()
    s = stream(js)
    for text in ("first", "DAMAGED", "third"):
        ok(s.publish("s.new", text))
    assert js.stop() == 0
    (later,) = folder_of(js).parent.iterdir()
    later.rename(later := folder_of(js, 7))
    (tmp_path / "aside").rename(folder_of(js))
    log = later / "000000000001.log"
    log.write_bytes(log.read_bytes().replace(b"DAMAGED", b"damaged"))
    _, client = repair(js.folder / "store")
    assert ok(Stream(client).publish("s.new"))["seq"] == 4


def test_copies_get_their_lost_messages_from_their_origin_again(js, repair):
    s = stream(js)
    copies = [s.sibling("M", mirror={"name": "S"}), s.sibling("T", sources=[{"name": "S"}])]
    for number in range(30):
        ok(s.publish("s.a", str(number).ljust(10_000)))
    eventually(lambda: [it.state("messages") for it in copies] == [30, 30])
    assert js.stop() == 0
    for number in (2, 3):
        logs(folder_of(js, number))[-1][0].unlink()
    _, client = repair(js.folder / "store")
    expected = [payload(it) for it in Stream(client).messages()]
    for name in "MT":
        copy = Stream(client, name)
        eventually(lambda: copy.state("messages") >= 30)  # noqa: B023
        assert [payload(it) for it in copy.messages()] == expected


def test_memory_does_not_follow_the_size_of_a_salvaged_stream(js, tmp_path):
    s, body = stream(js), os.urandom(MIB // 2)
    for _ in range(600):
        ok(s.publish("s.a", body))
    assert js.stop() == 0
    (folder_of(js) / "checkpoint").unlink()
    with subprocess.Popen(command(js.folder / "store", tmp_path / "new"), stdout=subprocess.PIPE) as process:
        peak = 0
        with suppress(AssertionError, OSError):
            while process.poll() is None:
                peak = peak_memory_mib(process.pid)
        assert b"SALVAGED, 600 messages" in process.communicate()[0]
    assert process.returncode == 1 and 0 < peak < 160


def occupied(new: Path) -> Path:
    (new / "something").mkdir(parents=True)
    return new


@pytest.mark.parametrize(
    ("destination", "flags", "words"),
    [
        (lambda old, new: old, [], "within the old store"),
        (lambda old, new: old / "jetstream/new", [], "within the old store"),
        (lambda old, new: new / "../store/new", [], "does not exist"),
        (lambda old, new: occupied(new), [], "not empty"),
        (lambda old, new: new, ["--config", "1=absent.json"], "absent.json"),
    ],
)
def test_what_would_harm_or_cannot_work_is_refused(
    store, tmp_path, destination: Callable[[Path, Path], Path], flags, words
):
    status, output = run(store, destination(store, tmp_path / "new"), *flags)
    assert status == 2 and words in output
    assert not (tmp_path / "new/jetstream").exists()


def test_a_store_in_use_is_refused(js, tmp_path):
    js.client()
    status, output = run(js.folder / "store", tmp_path / "new")
    assert status == 2 and "a broker has it open" in output
