"""Stores that earlier versions wrote open whole. `tests/fixtures/make_store.py` says what they hold."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from jetstream_helpers import (
    SECOND,
    Consumer,
    Stream,
    error,
    ok,
    payload,
    pick,
    restart,
    seqs,
    stored_headers,
    stream,
    until_status,
)
from wire import eventually

ARCHIVES = sorted((Path(__file__).parents[2] / "fixtures").glob("store-*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def store(request, tmp_path):
    subprocess.run(["tar", "-xf", request.param, "--no-same-owner", "-C", tmp_path], check=True)
    return tmp_path / "store"


def known_part(actual, expected):
    """`actual` without the fields that later versions have added."""
    if isinstance(actual, dict) and isinstance(expected, dict):
        return {key: known_part(actual.get(key), value) for key, value in expected.items()}
    return actual


def without_version(described):
    for key in [key for key in described["config"].get("metadata", {}) if key.startswith("_nats.")]:
        del described["config"]["metadata"][key]
    return described


def test_there_is_an_archive_of_the_format_that_is_written_today(js):
    js.client()
    version = json.loads((js.folder / "store/jetstream/corelay.json").read_text())["format"]
    assert f"store-{version}.tar.xz" in [path.name for path in ARCHIVES]


def test_store_check_passes_it(store):
    result = subprocess.run([os.environ["SERVER_BIN"], "store", "check", store], capture_output=True, text=True)
    count = len(json.loads(store.with_name("expected.json").read_text()))
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, f"{count} streams checked, no damage")


def test_it_opens_whole(store, start):
    expected = json.loads(store.with_name("expected.json").read_text())
    server = start("-js", "-sd", str(store))
    for _ in range(2):
        client = server.client()
        assert client.api("STREAM.NAMES")["streams"] == sorted(expected)
        for name, wanted in expected.items():
            if wanted is None:
                continue
            s = Stream(client, name)
            assert known_part(s.info(subjects_filter=">"), without_version(wanted["info"])) == wanted["info"]
            assert s.messages() == wanted["messages"]
            assert s.consumer_names() == sorted(wanted["consumers"])
            for consumer, info in wanted["consumers"].items():
                assert known_part(Consumer(client, name, consumer).info(), without_version(info)) == info
        server.restart(signal.SIGKILL)
    assert json.loads((store / "jetstream/corelay.json").read_text()) == {"format": 3}
    assert "[WRN]" not in server.log and "[ERR]" not in server.log


def test_it_goes_on_from_where_it_was(store, start):
    server = start("-js", "-sd", str(store))
    client = server.client()
    orders, jobs, empty = (Stream(client, name) for name in ("ORDERS", "JOBS", "EMPTY"))
    assert orders.stored() == [seq for seq in [*range(1, 21), *range(61, 71)] if seq not in (11, 14, 17, 65)]
    for number, seq in [(1, 1), (11, 11), (14, 14), (25, 65), (30, 70)]:
        assert pick(orders.publish_id("orders.0", f"order-{number}"), "seq", "duplicate") == (seq, True)
    assert pick(empty.publish_id("empty.a", "never stored"), "seq", "duplicate") == (3, True)
    assert (ok(orders.publish("orders.0"))["seq"], ok(empty.publish("empty.a"))["seq"]) == (71, 4)

    worker = Consumer(client, "JOBS", "worker")
    fresh = worker.take(5)
    assert seqs(fresh) == [7, 8, 9, 10, 51]
    worker.ack(*fresh)
    ok(worker.update(ack_wait=1))
    unacknowledged = worker.take(3)
    assert seqs(unacknowledged) == [1, 4, 6]
    worker.ack(*unacknowledged)
    restart(server, signal.SIGKILL, jobs)
    assert jobs.stored() == [52]


def subjects(handle):
    return sorted(handle.info(subjects_filter=">")["state"].get("subjects", {}))


def test_its_timers_copies_and_steered_consumers_go_on_too(store, start):
    server = start("-js", "-sd", str(store))
    client, places = server.client(), ("checkpoint", "log")

    due = Stream(client, "DUE")
    eventually(lambda: subjects(due) == [f"due.{place}.{it}" for place in places for it in ("fired", "never")], 15)
    assert due.state("messages") == 4

    timed = Stream(client, "TIMED")
    assert subjects(timed) == [f"timed.{place}.{it}" for place in places for it in ("batch", "brief", "never", "plan")]
    closing = {"Nats-Batch-Id": "open", "Nats-Batch-Sequence": "2", "Nats-Batch-Commit": "1"}
    assert error(timed.publish("timed.open", "x", closing)) == (400, 10176)
    ok(timed.update(max_age=SECOND // 10, duplicate_window=SECOND // 10))
    eventually(lambda: subjects(timed) == [f"timed.{place}.never" for place in places])

    assert Stream(client, "COUNTS").publish("counts.a", "", {"Nats-Incr": "+1"})["val"] == str(1 << 70)

    sourced, mirror = Stream(client, "SOURCED"), Stream(client, "MIRROR")
    for name in ("EAST", "WEST"):
        ok(Stream(client, name).publish(f"{name.lower()}.new"))
    eventually(lambda: {"east.new", "west.new"} <= set(subjects(sourced)) and mirror.stored() == [1, 3, 4], 15)
    assert sourced.span() == (2, 46, 47)

    letters = stream(server, "LETTERS")
    eventually(lambda: letters.state("messages") == 2, 15)
    found = [(payload(it), stored_headers(it)["Corelay-Dead-Letter-Detail"]) for it in letters.messages()]
    assert sorted(found) == [(b"1", place) for place in places]

    def fetch(consumer):
        return seqs(until_status(client, consumer.pull(batch=10, no_wait=True))[0])

    ordered = [Consumer(client, "STEERED", f"ordered_{place}") for place in places]
    assert [fetch(it) for it in ordered] == [[], []]
    ok(Stream(client, "STEERED").remove(3))
    assert [fetch(it) for it in ordered] == [[4], [4]]
    for paused in (Consumer(client, "STEERED", f"paused_{place}") for place in places):
        assert paused.available(20) == []
        ok(paused.api("PAUSE"))
        assert fetch(paused) == [1, 2, 4]


@pytest.mark.parametrize("store", ARCHIVES[1:], ids=lambda path: path.name, indirect=True)
def test_what_format_3_added_goes_on_too(store, start):
    client = start("-js", "-sd", str(store)).client()
    assert [it for it in subjects(Stream(client, "WIDE")) if "rolled" in it] == ["wide.rolled.*"]
    delayed = Consumer(client, "WIDE", "delayed")
    ok(delayed.update(ack_wait=1))
    assert delayed.available() == [] and delayed.info("num_ack_pending") == 1
