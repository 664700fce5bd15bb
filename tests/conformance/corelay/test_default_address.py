"""A broker with no config file, no address and no login is out of the network's reach."""

import os
import re
import socket
import subprocess
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import pytest

from wire import HOST, TIMEOUT, eventually, free_port

Run = Callable[..., subprocess.Popen[bytes]]


@pytest.fixture
def run(tmp_path: Path) -> Iterator[Run]:
    """Like `start`, but it gives no `-a`. The log is `log` in `tmp_path`."""
    processes = []

    def run(*flags: str, wrapper: Sequence[str] = ()) -> subprocess.Popen[bytes]:
        with open(tmp_path / "log", "wb") as log:
            processes.append(subprocess.Popen([*wrapper, os.environ["SERVER_BIN"], *flags], stderr=log))
        eventually(lambda: re.search(r"Server is ready|\[FTL\]", (tmp_path / "log").read_text()), 15)
        return processes[-1]

    yield run
    for process in processes:
        process.kill()
        process.wait()


def has_ipv6() -> bool:
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def first_line(host: str, port: int, request: bytes = b"") -> bytes:
    with socket.create_connection((host, port), TIMEOUT) as sock, sock.makefile("rb") as lines:
        sock.sendall(request)
        return lines.readline()


def test_both_ports_are_on_loopback_alone_and_the_log_says_how_to_open_them(run, tmp_path):
    port, http_port = free_port(), free_port()
    run("-p", str(port), "-m", str(http_port))
    for host in [HOST, "::1"] if has_ipv6() else [HOST]:
        assert first_line(host, port).startswith(b"INFO ")
        assert b" 200 " in first_line(host, http_port, b"GET /healthz HTTP/1.0\r\n\r\n")
    # A listener on every address would have this one too.
    for each in (port, http_port):
        with pytest.raises(ConnectionRefusedError):
            first_line("127.0.0.2", each)
    assert "-a 0.0.0.0" in (tmp_path / "log").read_text()


def test_the_environment_can_name_another_default(run, monkeypatch, tmp_path):
    monkeypatch.setenv("CORELAY_DEFAULT_HOST", "127.0.0.2")
    run("-p", str(port := free_port()))
    assert first_line("127.0.0.2", port).startswith(b"INFO ")
    assert "-a 0.0.0.0" not in (tmp_path / "log").read_text()


def test_a_port_that_is_taken_in_ipv6_alone_stops_the_start(run):
    if not has_ipv6():
        pytest.skip("this machine has no IPv6")
    with socket.create_server(("::1", port := free_port()), family=socket.AF_INET6):
        assert run("-p", str(port)).wait(15) == 1


def test_a_machine_without_ipv6_starts(run, tmp_path):
    script = 'ip link set lo up && ip -6 address flush dev lo && exec "$@"'
    wrapper = ["unshare", "-rn", "sh", "-c", script, "sh"]
    if subprocess.run([*wrapper, "true"], capture_output=True, check=False).returncode != 0:
        pytest.skip("a private network namespace is not permitted here")
    run("-m", "-1", wrapper=wrapper)
    assert "Server is ready" in (tmp_path / "log").read_text()
