"""A stream that cannot be opened keeps its name and subjects, says why, and comes back by itself."""

import json
import os
import signal
import subprocess
import urllib.error
from collections.abc import Callable
from pathlib import Path

import pytest

from fault_helpers import broker
from jetstream_helpers import Stream, error, ok, stream
from wire import Server, eventually

OFFLINE = (500, 10194)


@pytest.fixture
def stopped(start: Callable[..., Server]) -> Server:
    """A broker that was stopped with S in its first directory, after an update of S's subjects, and T in its second."""
    server = start(jetstream=True, monitor=True)
    s = stream(server, subjects=["old"])
    ok(s.update(subjects=["s.>"]))
    s.fill("s.a", "s.b")
    s.consumer()
    stream(server, "T").fill("t.a")
    assert server.stop() == 0
    return server


def root(server: Server) -> Path:
    return server.folder / "store/jetstream"


def take_away(server: Server, pattern: str) -> Callable[[], None]:
    """Move S's files of this pattern out of the store. The result puts them back."""
    moves = {path: server.folder / path.name for path in (root(server) / "streams/00000001").glob(pattern)}
    assert moves
    for path, aside in moves.items():
        path.rename(aside)

    def put_back() -> None:
        for path, aside in moves.items():
            aside.rename(path)

    return put_back


def started(server: Server) -> Stream:
    server.start()
    return Stream(server.client())


def health(server: Server, query: str = "") -> str:
    try:
        return str(server.monitor(f"/healthz{query}")["status"])
    except urllib.error.HTTPError as refusal:
        return str(json.load(refusal)["error"])


@pytest.mark.parametrize("pattern", ["*.log", "checkpoint", "*"])
def test_it_answers_with_the_cause_until_its_files_are_back(stopped, pattern):
    put_back = take_away(stopped, pattern)
    s = started(stopped)
    for refusal in [s.api("INFO"), s.create(subjects=["s.>"]), s.publish("s.a"), s.purge()]:
        assert error(refusal) == OFFLINE and "streams/00000001" in refusal["error"]["description"]
    assert error(Stream(s.client, "U").create(subjects=["s.a"])) == (400, 10065)
    ok(Stream(s.client, "U").create(subjects=["old"]))
    put_back()
    eventually(lambda: "error" not in s.api("INFO"), 15)
    assert (s.publish("s.a")["seq"], s.state("consumer_count"), health(stopped)) == (3, 1, "ok")
    assert s.client.api("STREAM.LIST")["total"] == 3
    stopped.restart(signal.SIGKILL)
    assert Stream(stopped.client()).stored() == [1, 2, 3]


def test_lists_and_reports_show_it(stopped):
    take_away(stopped, "*.log")
    client = started(stopped).client
    assert client.api("STREAM.NAMES")["streams"] == ["S", "T"]
    assert client.api("STREAM.NAMES", {"subject": "s.a"})["streams"] == ["S"]
    listed = client.api("STREAM.LIST")
    assert ([info["config"]["name"] for info in listed["streams"]], listed["total"]) == (["T"], 1)
    assert listed["missing"] == ["S"] and "streams/00000001" in listed["offline"]["S"]
    s, t = stopped.monitor("/jsz?streams=1")["account_details"][0]["stream_detail"]
    assert s["offline_reason"] == listed["offline"]["S"] and "offline_reason" not in t
    assert "'$G > S' could not be recovered" in health(stopped)
    assert health(stopped, "?account=$G&stream=T") == "ok"


def test_deleting_it_frees_its_name_and_its_directory(stopped):
    take_away(stopped, "checkpoint")
    s = started(stopped)
    ok(s.api("DELETE"))
    assert not (root(stopped) / "streams/00000001").exists() and health(stopped) == "ok"
    ok(s.create(subjects=["s.>"]))
    assert s.publish("s.a")["seq"] == 1


def test_its_checkpoint_names_it_in_a_store_without_an_index(stopped):
    (root(stopped) / "names.json").unlink()
    take_away(stopped, "*.log")
    s = started(stopped)
    assert error(s.create(subjects=["s.>"])) == OFFLINE
    ok(Stream(s.client, "U").create())


@pytest.mark.parametrize("way_out", ["files return", "directory goes"])
def test_while_its_name_is_unknown_no_stream_is_created_and_the_others_work(stopped, way_out):
    (root(stopped) / "names.json").write_text("garbage")
    put_back = take_away(stopped, "checkpoint")
    s = started(stopped)
    refusal = s.create(subjects=["s.>"])
    assert error(refusal) == (500, 10049) and "streams/00000001" in refusal["error"]["description"]
    assert "streams/00000001" in health(stopped)
    ok(Stream(s.client, "T").create(subjects=["t.>"]))
    assert s.publish("t.a")["seq"] == 2
    if way_out == "files return":
        put_back()
    else:
        (root(stopped) / "streams/00000001").rename(stopped.folder / "aside")
    eventually(lambda: health(stopped) == "ok", 15)
    ok(s.create(subjects=["s.>"]))
    assert s.publish("s.a")["seq"] == (3 if way_out == "files return" else 1)


def test_no_directory_gets_a_number_that_the_index_still_lists(stopped):
    (root(stopped) / "streams/00000002").rename(stopped.folder / "aside")
    ok(Stream(started(stopped).client, "U").create())
    assert sorted(path.name for path in (root(stopped) / "streams").iterdir()) == ["00000001", "00000003"]


def test_a_deleted_directory_that_cannot_be_removed_is_in_nobodys_way(tmp_path):
    as_a_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    (probe := tmp_path / "probe").touch(0)
    if subprocess.run(["sh", "-c", '"$@" true && ! "$@" cat "$0"', probe, *as_a_user], capture_output=True).returncode:
        pytest.skip("a file cannot be made unreadable here")
    with broker(tmp_path, wrapper=as_a_user) as server:
        stream(server).fill("s.a")
        server.stop()
        (root(server) / "streams/00000001").chmod(0)
        s = started(server)
        assert error(s.publish("s.a")) == OFFLINE
        ok(s.api("DELETE"))
        server.restart()
        assert stream(server).publish("s.a")["seq"] == 1
    (root(server) / "streams/00000001.tmp").chmod(0o700)
