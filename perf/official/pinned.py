"""A server on its default settings and one CPU, and a client of it that has one request under way at a time."""

from __future__ import annotations

import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

HOST = "127.0.0.1"
# A stalled server ends the run with an error.
PATIENCE_SECONDS = 30


class RunError(Exception):
    """Why a figure could not be measured."""


@contextmanager
def on_cpu(cpu: int) -> Iterator[None]:
    """Moves this process there for a while. A child that it starts meanwhile stays there."""
    own = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {cpu})
    try:
        yield
    finally:
        os.sched_setaffinity(0, own)


@contextmanager
def fresh_folder(parent: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="store-", dir=parent) as folder:
        yield Path(folder)
    # Otherwise the next run's first sync would pay for the removal.
    descriptor = os.open(parent, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@dataclass(frozen=True)
class Server:
    port: int
    cpu: int
    folder: Path


@contextmanager
def start(binary: str, cpu: int, store_dir: Path) -> Iterator[Server]:
    """A new process with an empty store, both of which go afterwards."""
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    with fresh_folder(store_dir) as folder:
        log = folder / "log"
        command = [binary, "-a", HOST, "-p", str(port), "-js", "-sd", str(folder)]
        with log.open("wb") as output, on_cpu(cpu):
            process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
        try:
            # Only the server's own word shows that the port is its, and not another program's.
            deadline = time.monotonic() + PATIENCE_SECONDS
            while "Server is ready" not in (printed := log.read_text(errors="replace")):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RunError(f"it did not start:\n{printed}")
                time.sleep(0.005)
            yield Server(port, cpu, folder)
        finally:
            process.kill()
            process.wait()


class Client:
    INBOX = "in"

    def __init__(self, server: Server) -> None:
        self._socket = socket.create_connection((HOST, server.port), PATIENCE_SECONDS)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._input = self._socket.makefile("rb")
        self._socket.sendall(f'CONNECT {{"verbose":false}}\r\nSUB {self.INBOX} 1\r\n'.encode())

    def close(self) -> None:
        self._input.close()
        self._socket.close()

    def request(self, subject: str, payload: bytes) -> tuple[bytes, int]:
        """The answer, and the nanoseconds from the write until it was read. A request to `INBOX` is its own answer."""
        frame = b"PUB %s %s %d\r\n%s\r\n" % (subject.encode(), self.INBOX.encode(), len(payload), payload)
        began = time.perf_counter_ns()
        self._socket.sendall(frame)
        while not (line := self._input.readline()).startswith(b"MSG"):
            if not line or line.startswith(b"-ERR"):
                raise RunError(f"it hung up: {line!r}")
            if line.startswith(b"PING"):
                self._socket.sendall(b"PONG\r\n")
        elapsed_ns = time.perf_counter_ns() - began
        return self._input.read(int(line.split()[-1]) + 2)[:-2], elapsed_ns

    def jetstream(self, subject: str, payload: bytes = b"") -> tuple[Any, int]:
        """As `request`, for an ack or an answer of the API, which must be a success."""
        body, elapsed_ns = self.request(subject, payload)
        answer = json.loads(body)
        if "error" in answer:
            raise RunError(f"it refused {subject}: {answer['error']}")
        return answer, elapsed_ns

    def create_stream(self, name: str) -> int:
        """Makes a file stream on the subject of its name. Returns the nanoseconds that it took."""
        config = {"name": name, "subjects": [name], "storage": "file"}
        return self.jetstream(f"$JS.API.STREAM.CREATE.{name}", json.dumps(config).encode())[1]


def connect(server: Server) -> closing[Client]:
    return closing(Client(server))
