"""Fixtures for corelay's own promises."""

import os
import subprocess

import pytest

from topology import net  # noqa: F401
from wire import HOST, free_port


@pytest.fixture(autouse=True)
def few_shards(monkeypatch):
    """Keeps the bounds on memory and descriptors independent of the machine's size."""
    monkeypatch.setenv("CORELAY_SHARDS", os.environ.get("CORELAY_SHARDS", "4"))


@pytest.fixture
def failed_start():
    """`failed_start(*flags, port=None, preexec=None)` gives the exit status and output of a broker that cannot run."""

    def failed_start(*flags, port=None, preexec=None):
        command = [os.environ["SERVER_BIN"], "-a", HOST, "-p", str(port or free_port()), *flags]
        result = subprocess.run(command, capture_output=True, text=True, timeout=15, preexec_fn=preexec, check=False)
        return result.returncode, (result.stdout + result.stderr).splitlines()

    return failed_start


@pytest.fixture
def relays():
    """`relays(server, count=8)` says whether each of `count` new clients hears from all of them."""

    def relays(server, count=8):
        clients = [server.client() for _ in range(count)]
        for client in clients:
            client.sub("roll.call")
        for index, client in enumerate(clients):
            client.pub("roll.call", str(index))
            client.flush()
        heard = [[int(msg.data) for msg in client.take()] for client in clients]
        for client in clients:
            client.close()
        return heard == [list(range(count))] * count

    return relays
