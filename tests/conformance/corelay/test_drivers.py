"""The choice of driver, where the kernel forbids or rations io_uring."""

import contextlib
import os
import resource
import shutil
import tempfile

import pytest

from linux import forbid_io_uring, io_uring_allowed

NOBODY = 65534
LOCKED_BYTES = 8192 * 1024  # `ulimit -l 8192`, the default of most distributions.

needs_io_uring = pytest.mark.skipif(not io_uring_allowed(), reason="io_uring is forbidden here")


@pytest.fixture(autouse=True)
def default_driver(monkeypatch):
    monkeypatch.delenv("CORELAY_IO", raising=False)


@pytest.fixture
def public_binary(monkeypatch):
    """Runs a copy of the broker that every user can reach."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copy(os.environ["SERVER_BIN"], folder)
        for path in (folder, copy):
            os.chmod(path, 0o755)
        monkeypatch.setenv("SERVER_BIN", copy)
        yield


def become_ordinary_user():
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (LOCKED_BYTES, LOCKED_BYTES))
    if os.geteuid() == 0:
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)


def rings(server):
    """How many io_uring instances the broker has open."""
    folder = f"/proc/{server.process.pid}/fd"
    count = 0
    for name in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):  # closed since the listing
            count += os.readlink(f"{folder}/{name}").endswith("[io_uring]")
    return count


def test_where_io_uring_is_forbidden_the_broker_says_so_and_serves_on_epoll(start, relays):
    server = start(preexec=forbid_io_uring)
    assert relays(server)
    assert server.stop() == 0
    assert len([line for line in server.log.splitlines() if "epoll" in line and "io_uring" in line]) == 1


def test_where_io_uring_is_forbidden_asking_for_it_is_an_error(failed_start):
    status, lines = failed_start("--io", "uring", preexec=forbid_io_uring)
    assert status == 1
    assert "io_uring" in lines[-1]


@needs_io_uring
def test_io_uring_is_the_default_where_it_is_allowed(server, relays):
    assert relays(server)
    assert rings(server) > 0


def test_epoll_opens_no_ring(start, relays):
    server = start("--io", "epoll")
    assert relays(server)
    assert rings(server) == 0


@needs_io_uring
@pytest.mark.usefixtures("public_binary")
def test_32_uring_shards_start_for_an_ordinary_user_with_8_mib_of_locked_memory(start, relays):
    if 0 <= resource.getrlimit(resource.RLIMIT_MEMLOCK)[1] < LOCKED_BYTES:
        pytest.skip("the hard limit on locked memory is below 8 MiB")
    server = start("--io", "uring", "--shards", "32", preexec=become_ordinary_user)
    assert relays(server, 40)
    assert server.stop() == 0
