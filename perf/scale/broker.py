"""A server under measurement, and a client that moves messages in bulk."""

from __future__ import annotations

import io
import json
import os
import re
import resource
import signal
import socket
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

WINDOW = 4000
PAYLOAD = b"x" * 128
# A stalled server ends the run with an error.
PATIENCE_SECONDS = 120


def free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


class Broker:
    """One process with one shard, on the first CPU unless it is given another."""

    def __init__(
        self,
        binary: str,
        folder: Path,
        config: str,
        files_max: int | None = None,
        port: int | None = None,
        cpu: int | None = None,
        env: dict[str, str] | None = None,
    ) -> None:
        self.binary, self.folder, self.files_max = binary, folder, files_max
        self.log, self.config = folder / "log", folder / "conf"
        self.config.write_text(config)
        self.env = os.environ | (env or {})
        self.port = port or free_ports(1)[0]
        self.cpu = min(os.sched_getaffinity(os.getppid())) if cpu is None else cpu
        self.start()

    def start(self) -> None:
        def confine() -> None:
            os.sched_setaffinity(0, {self.cpu})
            if self.files_max:
                resource.setrlimit(resource.RLIMIT_NOFILE, (self.files_max, self.files_max))

        command = [self.binary, "-a", "127.0.0.1", "-p", str(self.port), "-c", str(self.config), "-D"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, stderr=log, env=self.env, preexec_fn=confine)
        while "Server is ready" not in self.log.read_text():
            if self.process.poll() is not None:
                raise RuntimeError(f"{self.binary} did not start:\n{self.log.read_text()}")
            time.sleep(0.01)

    def stop(self) -> None:
        self.process.send_signal(signal.SIGINT)
        self.process.wait(PATIENCE_SECONDS)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def restart_cold(self) -> None:
        """Also drops the store from the kernel's cache."""
        self.stop()
        for path in self.files():
            with path.open("rb") as file:
                os.fsync(file.fileno())
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        self.start()

    def files(self) -> list[Path]:
        return [Path(folder, name) for folder, _, names in os.walk(self.folder / "jetstream") for name in names]

    def disk_mib(self) -> float:
        try:
            return sum(path.stat().st_blocks for path in self.files()) / 2048
        except FileNotFoundError:
            return self.disk_mib()

    def _number(self, file: str, name: str) -> int:
        return int(re.findall(rf"^{name}:\s*(\d+)", Path(f"/proc/{self.process.pid}/{file}").read_text(), re.M)[0])

    def resident_mib(self) -> float:
        return self._number("status", "VmRSS") / 1024

    def peak_mib(self) -> float:
        return self._number("status", "VmHWM") / 1024

    def cpu_seconds(self) -> float:
        """User and kernel time, from the clock that clock_getcpuclockid(3) names."""
        return time.clock_gettime((~self.process.pid << 3) | 2)

    def read_mib(self) -> float:
        """What it has read from the device."""
        return self._number("io", "read_bytes") / (1 << 20)

    def open_files(self) -> int:
        return len(os.listdir(f"/proc/{self.process.pid}/fd"))

    def long_turns_us(self) -> list[int]:
        """corelay's turns of over a millisecond of CPU since it started."""
        return [int(micros) for micros in re.findall(r"spent (\d+) µs of CPU", self.log.read_text())]


class Client:
    def __init__(self, broker: Broker) -> None:
        self.socket = socket.create_connection(("127.0.0.1", broker.port), PATIENCE_SECONDS)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.input = io.BufferedReader(self.socket.makefile("rb", 0), 1 << 20)
        self.socket.sendall(b'CONNECT {"verbose":false,"headers":true}\r\nSUB in 1\r\n')

    def receive(self) -> tuple[list[bytes], bytes]:
        """The words of the next message's control line, and its body."""
        while not (line := self.input.readline()).startswith((b"MSG", b"HMSG")):
            if not line or line.startswith(b"-ERR"):
                raise RuntimeError(f"the server hung up: {line!r}")
            if line.startswith(b"PING"):
                self.socket.sendall(b"PONG\r\n")
        words = line.split()
        return words, self.input.read(int(words[-1]) + 2)[:-2]

    def round_trip(self, operations: bytes) -> None:
        """Returns once the server has carried them out. No message may arrive meanwhile."""
        self.socket.sendall(operations + b"PING\r\n")
        while not (line := self.input.readline()).startswith(b"PONG"):
            if not line or line.startswith(b"-ERR"):
                raise RuntimeError(f"the server hung up: {line!r}")
            if line.startswith(b"PING"):
                self.socket.sendall(b"PONG\r\n")

    def answer(self) -> Any:
        answer = json.loads(self.receive()[1])
        if "error" in answer:
            raise RuntimeError(answer["error"])
        return answer

    def request(self, subject: str, body: Any = None) -> None:
        data = json.dumps(body).encode() if body else b""
        self.socket.sendall(b"PUB $JS.API.%s in %d\r\n%s\r\n" % (subject.encode(), len(data), data))

    def api(self, subject: str, body: Any = None) -> Any:
        self.request(subject, body)
        return self.answer()

    def create_stream(self, name: str = "S", **config: Any) -> None:
        self.api(f"STREAM.CREATE.{name}", {"name": name, "subjects": [f"{name.lower()}.>"]} | config)

    def create_consumer(self, name: str = "C", **config: Any) -> Any:
        return self.api(f"CONSUMER.CREATE.S.{name}", {"stream_name": "S", "config": {"durable_name": name} | config})

    def state(self) -> Any:
        return self.api("STREAM.INFO.S")["state"]

    def fill(self, count: int, subject: Callable[[int], bytes], has_ids: bool = False, first: int = 0) -> None:
        """Publishes in windows, of which only the last message asks for an ack."""

        def frame(number: int, reply: bytes = b"") -> bytes:
            if not has_ids:
                return b"PUB %s %s128\r\n%s\r\n" % (subject(number), reply, PAYLOAD)
            headers = b"NATS/1.0\r\nNats-Msg-Id: %022d\r\n\r\n" % number
            return b"HPUB %s %s49 177\r\n%s%s\r\n" % (subject(number), reply, headers, PAYLOAD)

        for start in range(first, first + count, WINDOW):
            last = min(start + WINDOW, first + count) - 1
            self.socket.sendall(b"".join(map(frame, range(start, last))) + frame(last, b"in "))
            if start > first:
                self.answer()
        self.answer()

    def pull(self, count: int, name: str = "C") -> list[bytes]:
        """Returns the messages' ack subjects."""
        self.request(f"CONSUMER.MSG.NEXT.S.{name}", {"batch": count})
        return [self.receive()[0][3] for _ in range(count)]

    def skim(self, count: int) -> None:
        """Pulls messages that `fill` made, and only counts them."""
        self.request("CONSUMER.MSG.NEXT.S.C", {"batch": count})
        end, left_over = b"x\r\n", b""
        while count > 0:
            chunk = left_over + self.input.read1(1 << 20)
            if chunk == left_over:
                raise RuntimeError("the server hung up")
            count, left_over = count - chunk.count(end), chunk[1 - len(end) :]

    def acknowledge(self, subjects: list[bytes]) -> None:
        self.socket.sendall(b"".join(b"PUB %s 0\r\n\r\n" % subject for subject in subjects))
