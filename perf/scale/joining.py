"""Measures a server that joins, by a route, another that has many subscriptions."""

from __future__ import annotations

import http.client
import json
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from broker import PATIENCE_SECONDS, WINDOW, Broker, Client, free_ports

POLL_SECONDS = 0.005


class Member(Broker):
    """A clustered server with a monitoring port. It does not spin, so that its CPU time is all work."""

    def __init__(self, binary: str, folder: Path, cpu: int, seed: Member | None) -> None:
        port, self.http_port, self.route_port = free_ports(3)
        routes = f'routes: ["nats://127.0.0.1:{seed.route_port}"]' if seed else ""
        cluster = f'cluster {{\nname: scale\nlisten: "127.0.0.1:{self.route_port}"\n{routes}\n}}\n'
        config = f'http: "127.0.0.1:{self.http_port}"\n{cluster}'
        super().__init__(binary, folder, config, port=port, cpu=cpu, env={"CORELAY_SPIN": "0"})

    def page(self, path: str) -> Any:
        """None if the server has no such page."""
        with closing(http.client.HTTPConnection("127.0.0.1", self.http_port, PATIENCE_SECONDS)) as connection:
            connection.request("GET", path)
            answer = connection.getresponse()
            return json.load(answer) if answer.status == 200 else None

    def subscriptions_learnt(self) -> int:
        """On its fullest route. One account's are all on one, and the system account has another."""
        return max((route["subscriptions"] for route in self.page("/routez")["routes"] or []), default=0)

    def memory(self) -> str:
        return f"{self.resident_mib():.0f} MiB, peak {self.peak_mib():.0f} MiB"


class Turns:
    """A server's turns from now on, or since it started. Only corelay has any to report."""

    def __init__(self, member: Member, from_start: bool = False) -> None:
        self.member = member
        self.mark = None if from_start else member.page("/latencyz?since=start")
        self.logged_before = 0 if from_start else len(member.long_turns_us())

    def describe(self) -> str:
        since = f"&since={self.mark['cursor']}" if self.mark else ""
        if not (page := self.member.page(f"/latencyz?slowest=1{since}")):
            return ""
        text = f"; longest turn {page['all']['turn_ns']['max'] // 1000:,} µs"
        if recorded := page["shards"][0]["slowest_turns"]:
            text += f", with {recorded[0]['cpu_ns'] // 1000:,} µs of CPU"
        if long := self.member.long_turns_us()[self.logged_before :]:
            return f"{text}; {len(long)} turns over 1 ms of CPU, the longest {max(long):,} µs"
        return f"{text}; no turn over 1 ms of CPU"


@contextmanager
def started(binary: str, parent: Path, cpu: int, seed: Member | None = None) -> Iterator[Member]:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        member = Member(binary, Path(folder), cpu, seed)
        try:
            yield member
        finally:
            member.kill()


def subject(number: int) -> bytes:
    return b"device.%d.%d" % (number % 1000, number)


def subscribe(client: Client, count: int) -> None:
    """Brings the client's subscriptions to `count`, with the one that it starts with."""
    for start in range(1, count, WINDOW):
        numbers = range(start, min(start + WINDOW, count))
        client.round_trip(b"".join(b"SUB %s %d\r\n" % (subject(number), number + 1) for number in numbers))
    client.round_trip(b"")


def await_subscriptions(member: Member, count: int) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while (learnt := member.subscriptions_learnt()) < count:
        if time.monotonic() > deadline:
            raise RuntimeError(f"{member.binary} learnt {learnt:,} of {count:,} subscriptions in {PATIENCE_SECONDS} s")
        time.sleep(POLL_SECONDS)


def measure(binary: str, parent: Path, count: int) -> Iterator[str]:
    name, cpus = Path(binary).name, os.sched_getaffinity(os.getppid())
    with started(binary, parent, min(cpus)) as first:
        subscriber = Client(first)
        subscribe(subscriber, count)
        mib_before, first_turns = first.resident_mib(), Turns(first)
        cpu_before, began = first.cpu_seconds(), time.monotonic()
        with started(binary, parent, max(cpus), first) as second:
            await_subscriptions(second, count)
            seconds = time.monotonic() - began
            first_cpu, second_cpu = first.cpu_seconds() - cpu_before, second.cpu_seconds()
            first_use = f"from {mib_before:.0f} to {first.memory()}{first_turns.describe()}"
            second_use = f"{second.memory()}{Turns(second, from_start=True).describe()}"
            # A count alone does not show that the subscriptions work.
            publisher = Client(second)
            last = subject(count - 1) if count > 1 else b"in"
            publisher.socket.sendall(b"PUB %s 0\r\n\r\n" % last)
            assert subscriber.receive()[0][1] == last
    each = f"{(first_cpu + second_cpu) / count * 1e6:,.2f} µs of both servers' CPU each"
    yield f"{name}, {count:,} subscriptions learnt in {seconds:.3f} s: {each}"
    yield f"{name}, the server that has them: {first_cpu:.3f} s of CPU, {first_use}"
    yield f"{name}, the server that joins: {second_cpu:.3f} s of CPU, {second_use}"
