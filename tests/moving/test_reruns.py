"""`corelay store import` run again: it follows what a source removes, and keeps what a source loses."""

import os
import shutil
from pathlib import Path
from unittest import mock

import pytest

from jetstream_helpers import SECOND, Consumer, Stream, bucket, ok, seqs, stream
from wire import Server, eventually

HOUR = 3600 * SECOND


def files(folder: Path) -> dict[Path, tuple[int, bytes]]:
    return {path: (path.stat().st_mtime_ns, path.read_bytes() if path.is_file() else b"") for path in folder.rglob("*")}


def start_again(source: Server) -> None:
    with mock.patch.dict(os.environ, SERVER_BIN=os.environ["NATS_SERVER"]):
        source.start()


def damage(source: Server, pattern: str) -> None:
    """Restarts the source without the files and folders that match."""
    source.stop()
    paths = list((source.folder / "store").rglob(pattern))
    assert paths
    for path in paths:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    start_again(source)


def lose_the_stream(source: Server) -> None:
    damage(source, "streams/S")


def lose_and_recreate_the_stream(source: Server) -> None:
    lose_the_stream(source)
    stream(source).fill(*["s.new"] * 9)


def lose_the_messages_and_publish_others(source: Server) -> None:
    damage(source, "S/msgs")
    s = Stream(source.client())
    s.fill(*["s.new"] * 9)
    s.remove(5)


def lose_the_message_blocks(source: Server) -> None:
    damage(source, "*.blk")


def purge(source: Server) -> None:
    ok(Stream(source.client()).purge())


@pytest.mark.parametrize("retention", ["limits", "workqueue"])
@pytest.mark.parametrize(
    "mishap",
    [
        lose_the_stream,
        lose_and_recreate_the_stream,
        lose_the_messages_and_publish_others,
        lose_the_message_blocks,
        purge,
    ],
)
def test_only_overwrite_gives_up_a_copy_that_the_source_has_lost(peer, run_import, serve, mishap, retention):
    source = peer()
    s = stream(source, retention=retention)
    consumer = s.consumer(ack_wait=HOUR)
    s.fill(*["s.a"] * 5)
    consumer.ack(*consumer.take(2))
    eventually(lambda: s.state("messages") == (5 if retention == "limits" else 3))
    held = s.messages()
    run_import(source)
    mishap(source)
    for flags in ([], ["--dry-run"]):
        said = run_import(source, *flags, status=1)
        assert "S: NOT IMPORTED" in said and "--overwrite" in said
    run_import(source, "--dry-run", "--overwrite")
    broker = serve()
    assert Stream(broker.client()).messages() == held
    assert Consumer(broker.client()).position("ack_floor") == (2, 2)
    broker.stop()

    run_import(source, "--overwrite")
    broker.start()
    there, here = Stream(source.client()), Stream(broker.client())
    if mishap is lose_the_stream:
        assert "error" in here.api("INFO")
    else:
        assert (here.messages(), here.state("last_seq")) == (there.messages(), there.state("last_seq"))


def test_messages_that_the_source_reports_as_damaged_stay_in_the_copy(peer, run_import, serve):
    source = peer()
    s = stream(source)
    for number in range(5):
        ok(s.publish("s.a", f"payload-{number}"))
    run_import(source)
    source.stop()
    (block,) = (source.folder / "store").rglob("*.blk")
    block.write_bytes(block.read_bytes().replace(b"payload-2", b"PAYLOAD-2"))
    (block.parent / "index.db").unlink()
    start_again(source)
    assert "S: NOT IMPORTED" in run_import(source, status=1)
    assert Stream(serve().client()).stored() == [1, 2, 3, 4, 5]


def test_a_copy_may_be_emptied_by_acks_and_by_limits(peer, run_import, serve):
    source = peer()
    queues = [stream(source, retention.upper(), retention=retention) for retention in ("workqueue", "interest")]
    workers = [queue.consumer(ack_wait=HOUR) for queue in queues]
    limits = {"COUNT": {"max_msgs": 3}, "BYTES": {"max_bytes": 130}, "KEYS": {"max_msgs_per_subject": 3}}
    rolling = [stream(source, name, **limit) for name, limit in limits.items()]
    aging, rolled = stream(source, "AGING"), stream(source, "ROLLED", allow_rollup_hdrs=True)
    rolled.fill("rolled.b")
    for s in [*queues, aging, rolled, *rolling]:
        s.fill(*[f"{s.name.lower()}.a"] * 3)
    taken = [worker.take(2) for worker in workers]
    run_import(source)
    for worker, messages in zip(workers, taken, strict=True):
        worker.ack(*messages, *worker.take(1))
    ok(aging.update(max_age=SECOND // 10, duplicate_window=SECOND // 10))
    for s in rolling:
        s.fill(*[f"{s.name.lower()}.a"] * 3)
    ok(rolled.publish("rolled.a", "x", {"Nats-Rollup": "all"}))
    eventually(lambda: [s.state("messages") for s in [*queues, aging]] == [0, 0, 0])
    assert "7 streams imported and verified" in run_import(source)
    here = serve().client()
    assert [Stream(here, s.name).stored() for s in [*queues, aging, rolled, *rolling]] == [
        [],
        [],
        [],
        [5],
        *[[4, 5, 6]] * 3,
    ]


def test_one_put_does_not_explain_that_all_keys_of_a_bucket_are_gone(peer, run_import, serve):
    source = peer()
    kv = bucket(source, history=1)
    kv.fill("$KV.B.a", "$KV.B.b", "$KV.B.c")
    run_import(source)
    ok(kv.purge())
    kv.fill("$KV.B.a")
    assert "none of the copy's 3 messages" in run_import(source, status=1)
    assert Stream(serve().client(), kv.name).stored() == [1, 2, 3]


def test_a_copy_that_cannot_be_opened_is_not_hidden_by_a_new_one(peer, run_import, store):
    source = peer()
    stream(source).fill("s.a")
    run_import(source)
    (folder,) = store.glob("*/streams/*")
    (folder / "checkpoint").write_bytes(b"damaged")
    assert "S: NOT IMPORTED: it could hide a stream that is here" in run_import(source, "--overwrite", status=1)
    assert list(store.glob("*/streams/*")) == [folder]


@pytest.mark.parametrize("lost", ["obs/C", "obs/C/o.dat", "obs/C, and is made again"])
@pytest.mark.parametrize("retention", ["limits", "interest"])
def test_a_consumers_progress_outlasts_the_sources(peer, run_import, serve, lost, retention):
    source = peer()
    s = stream(source, retention=retention)
    consumer = s.consumer(ack_wait=HOUR)
    s.fill(*["s.a"] * 5)
    consumer.ack(*consumer.take(2))
    run_import(source)
    damage(source, lost.split(",")[0])
    if "again" in lost:
        Stream(source.client()).consumer()
    said = run_import(source, status=1)
    assert "consumer C" in said and "--overwrite" in said
    broker = serve()
    assert seqs(Consumer(broker.client()).available()) == [3, 4, 5]
    broker.stop()
    run_import(source, "--overwrite")
    broker.start()
    assert Stream(broker.client()).consumer_names() == Stream(source.client()).consumer_names()


def test_a_trial_on_corelay_and_a_short_lived_consumer_need_no_flag(peer, run_import, serve, store):
    source = peer()
    s, jobs = stream(source), stream(source, "JOBS", retention="workqueue")
    watcher = s.ephemeral(inactive_threshold=60 * SECOND)
    for handle in (s, jobs):
        handle.consumer()
        handle.fill(*[f"{handle.name.lower()}.a"] * 3)
    run_import(source)
    ok(watcher.api("DELETE"))
    broker = serve()
    for name in ("S", "JOBS"):
        trial = Consumer(broker.client(), name)
        trial.ack(*trial.take(2))
    broker.stop()
    assert "would be copied afresh" in run_import(source, "--dry-run")
    assert "copied afresh" in run_import(source)
    assert len(list(store.glob("*/streams/*"))) == 2
    broker.start()
    assert Stream(broker.client()).consumer_names() == ["C"]
    assert [seqs(Consumer(broker.client(), name).available()) for name in ("S", "JOBS")] == [[1, 2, 3]] * 2


def test_a_kept_copy_keeps_its_subjects(peer, run_import, serve):
    source = peer()
    s = stream(source)
    s.fill("s.a")
    run_import(source)
    ok(s.api("DELETE"))
    stream(source, subjects=["moved"])
    stream(source, "A", subjects=["s.a"])
    assert "A: NOT IMPORTED: its subjects overlap with those of S" in run_import(source, status=1)
    assert Stream(serve().client()).stored() == [1]


def test_a_dry_run_writes_nothing_and_says_what_a_run_does(peer, run_import, store):
    source = peer()
    s = stream(source)
    s.fill(*["s.a"] * 5)
    s.consumer(ack_wait=HOUR).take(2)
    counts = "5 messages (5 added, 0 removed), last sequence 5, 1 consumer"
    assert f"S: would have {counts}" in run_import(source, "--dry-run")
    assert not store.exists()
    store.mkdir()
    run_import(source, "--dry-run")
    assert files(store) == {}
    assert f"S: {counts}" in run_import(source)

    s.fill(*["s.a"] * 3)
    for seq in (1, 5, 7):
        ok(s.remove(seq))
    stream(source, "T")
    before = files(store)
    counts = "5 messages (2 added, 2 removed), last sequence 8, 1 consumer"
    said = run_import(source, "--dry-run", "--overwrite")
    assert f"S: would have {counts}" in said and "2 streams would be imported" in said
    assert files(store) == before
    assert f"S: {counts}" in run_import(source)


def test_the_account_is_the_sources_unless_an_earlier_run_filled_another(peer, run_import, serve, store):
    accounts = "accounts { A: {jetstream: enabled, users: [{user: a, password: a}]} }"
    source, login = peer(config=accounts), {"user": "a", "pass": "a"}
    flags = ["--user", "a", "--password", "a"]
    s = Stream(source.client(**login))
    ok(s.create(subjects=["s"]))
    s.fill("s")
    assert "into account A of" in run_import(source, *flags)
    broker = serve(accounts)
    assert Stream(broker.client(**login)).stored() == [1]
    broker.stop()

    shutil.rmtree(store)
    run_import(source, *flags, "--account", "$G")
    s.fill("s")
    said = run_import(source, *flags)
    assert "into account $G of" in said and "an earlier run filled this account" in said
    run_import(source, *flags, "--account", "B")
    assert "choose one with --account" in run_import(source, *flags, status=2)
    assert Stream(serve().client()).stored() == [1, 2]
