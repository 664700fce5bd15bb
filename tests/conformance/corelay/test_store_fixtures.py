"""Stores that earlier versions wrote open whole. `tests/fixtures/make_store.py` says what they hold."""

import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from jetstream_helpers import Consumer, Stream, ok, pick, restart, seqs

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
            s = Stream(client, name)
            assert known_part(s.info(subjects_filter=">"), without_version(wanted["info"])) == wanted["info"]
            assert s.messages() == wanted["messages"]
            assert s.consumer_names() == sorted(wanted["consumers"])
            for consumer, info in wanted["consumers"].items():
                assert known_part(Consumer(client, name, consumer).info(), without_version(info)) == info
        server.restart(signal.SIGKILL)
    assert json.loads((store / "jetstream/corelay.json").read_text()) == {"format": 2}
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
