"""Where the store is when no `store_dir` is given. The fixtures point every default at the test's own directory."""

import shutil
from collections.abc import Callable
from pathlib import Path

import pytest

from jetstream_helpers import Stream, stream
from wire import Server


@pytest.fixture
def temporary(tmp_path: Path) -> Path:
    return tmp_path / "tmp/nats"


def store_of(server: Server) -> Path:
    return Path(server.monitor("/jsz")["config"]["store_dir"]).parent


def leave_stream(start: Callable[..., Server], store: Path, name: str) -> None:
    server = start("-js", "-sd", str(store))
    stream(server, name).fill(f"{name.lower()}.a")
    assert server.stop() == 0


@pytest.mark.parametrize(
    ("variable", "inner"), [("STATE_DIRECTORY", ""), ("XDG_DATA_HOME", "corelay"), ("HOME", ".local/share/corelay")]
)
def test_the_store_outlasts_the_temporary_directory(start, tmp_path, monkeypatch, temporary, variable, inner):
    if variable == "HOME":
        monkeypatch.delenv("XDG_DATA_HOME")
    monkeypatch.setenv(variable, str(tmp_path / "place"))
    server = start("-js", monitor=True)
    stream(server).fill("s.a")
    assert store_of(server) == tmp_path / "place" / inner
    server.stop()
    shutil.rmtree(temporary.parent, ignore_errors=True)
    server.start()
    assert Stream(server.client()).stored() == [1]


def test_streams_in_the_temporary_directory_open_unless_the_default_has_streams_too(start, tmp_path, temporary):
    start("-js").stop()
    leave_stream(start, temporary, "OLD")
    server = start("-js", monitor=True)
    assert Stream(server.client(), "OLD").stored() == [1] and store_of(server) == temporary
    server.stop()
    assert "a reboot may empty" in server.log
    leave_stream(start, tmp_path / "data/corelay", "NEW")
    server = start("-js")
    assert server.client().api("STREAM.NAMES")["streams"] == ["NEW"]
    server.stop()
    assert f"Not serving the streams in {temporary}" in server.log


def test_nats_servers_data_in_the_temporary_directory_is_left_alone(start, tmp_path, temporary):
    (temporary / "jetstream/$G/streams/ORDERS/msgs").mkdir(parents=True)
    assert store_of(start("-js", monitor=True)) == tmp_path / "data/corelay"
    assert [path.name for path in (temporary / "jetstream").iterdir()] == ["$G"]
