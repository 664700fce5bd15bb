"""Measures streams, and a server that joins another, at a size and at a tenth of it. scripts/scale runs it."""

from __future__ import annotations

import argparse
import filecmp
import json
import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import bare
import joining
from broker import Broker, Client

RARE_EVERY = 100_000
SECOND = 10**9


@dataclass
class Run:
    corelay: str
    peer: str | None
    parent: Path
    divisor: int

    @contextmanager
    def broker(self, binary: str | None = None, settings: str = "", files_max: int | None = None) -> Iterator[Broker]:
        with tempfile.TemporaryDirectory(dir=self.parent) as folder:
            config = f"jetstream {{\nstore_dir: {json.dumps(folder)}\n{settings}\n}}\n"
            broker = Broker(binary or self.corelay, Path(folder), config, files_max)
            try:
                yield broker
            finally:
                broker.kill()


def timed(work: Callable[[], object]) -> float:
    started = time.monotonic()
    work()
    return time.monotonic() - started


def rotating(number: int) -> bytes:
    return b"s.rare" if number % RARE_EVERY == RARE_EVERY // 2 else b"s.%d" % (number % 1000)


def turns(broker: Broker, since: int = 0) -> str:
    long = broker.long_turns_us()[since:]
    return f"{len(long)} turns over 1 ms, the longest {max(long)} µs" if long else "no turn over 1 ms"


def messages(run: Run) -> Iterator[str]:
    count = 20_000_000 // run.divisor
    with run.broker() as broker:
        client = Client(broker)
        client.create_stream(allow_direct=True)
        seconds = timed(lambda: client.fill(count, rotating))
        yield f"{count:,} messages written in {seconds:.1f} s, peak {broker.peak_mib():.0f} MiB"
        broker.restart_cold()
        client, before, rare = Client(broker), broker.read_mib(), count // RARE_EVERY
        seconds = timed(lambda: (client.create_consumer("R", filter_subject="s.rare"), client.pull(rare, "R")))
        read = f"{broker.read_mib() - before:.0f} of {broker.disk_mib():.0f} MiB"
        yield f"{rare} rare messages found cold in {seconds:.2f} s, reading {read}"
        broker.restart_cold()
        client = Client(broker)
        client.create_consumer()
        seconds = timed(lambda: client.skim(count))
        yield f"all read cold in {seconds:.1f} s, peak {broker.peak_mib():.0f} MiB"


def tables(run: Run) -> Iterator[str]:
    count = 1_000_000 // run.divisor

    def growth(subject: Callable[[int], bytes], has_ids: bool) -> tuple[float, float]:
        with run.broker(settings="cache_size: 1MB") as broker:
            client = Client(broker)
            client.create_stream(duplicate_window=3600 * SECOND)
            client.fill(200_000, rotating)
            before = broker.resident_mib()
            seconds = timed(lambda: client.fill(count, subject, has_ids))
            return (broker.resident_mib() - before) * (1 << 20) / count, seconds

    each, seconds = growth(lambda number: b"s.%020d" % number, False)
    yield f"{count:,} subjects in {seconds:.1f} s: {each:.0f} bytes each, with their 22 of text"
    each, seconds = growth(rotating, True)
    yield f"{count:,} ids in {seconds:.1f} s: {each:.0f} bytes each, with their 22 of text"


def breadth(run: Run) -> Iterator[str]:
    streams, consumers = 1000 // run.divisor, 5000 // run.divisor
    with run.broker(files_max=1024) as broker:
        client = Client(broker)

        def use_streams() -> None:
            for number in range(streams):
                client.create_stream(f"S{number}")
            client.fill(100 * streams, lambda number: b"s%d.a" % (number % streams))
            for number in range(streams):
                assert client.api(f"STREAM.INFO.S{number}")["state"]["messages"] == 100

        seconds = timed(use_streams)
        used = f"{broker.open_files()} open files, {broker.resident_mib():.0f} MiB, {broker.disk_mib():.0f} MiB of disk"
        yield f"{streams:,} streams made and filled in {seconds:.1f} s: {used}"
    with run.broker(files_max=1024) as broker:
        client = Client(broker)
        client.create_stream()

        def use_consumers() -> None:
            for number in range(consumers):
                client.create_consumer(f"C{number}", filter_subject=f"s.{number}", ack_policy="explicit")
            client.fill(100 * consumers, lambda number: b"s.%d" % (number % consumers))
            for number in range(consumers):
                client.acknowledge(client.pull(100, f"C{number}"))
            assert client.api(f"CONSUMER.INFO.S.C{consumers - 1}")["ack_floor"]["consumer_seq"] == 100

        seconds = timed(use_consumers)
        used = f"{broker.open_files()} open files, {broker.resident_mib():.0f} MiB"
        yield f"{consumers:,} consumers made and drained in {seconds:.1f} s: {used}"


def churn(run: Run) -> Iterator[str]:
    count, step = 5_000_000 // run.divisor, 20_000
    configs: list[dict[str, object]] = [{"retention": "workqueue"}, {"max_msgs_per_subject": 1}]
    for name, config in zip(["a work queue", "1,000 keys"], configs, strict=True):
        with run.broker() as broker:
            client, peak = Client(broker), 0.0
            client.create_stream("S", **config)
            client.fill(1, lambda _: b"s.old")
            if "retention" in config:
                client.create_consumer(filter_subject="s.*.new", ack_policy="explicit", max_ack_pending=step)
            for _ in range(count // step):
                client.fill(step, lambda number: b"s.%d.new" % (number % 1000))
                if "retention" in config:
                    client.acknowledge(client.pull(step))
                peak = max(peak, broker.disk_mib())
            time.sleep(3)
            assert client.state()["first_seq"] == 1
            yield f"{count:,} through {name}: at most {peak:.0f} MiB of disk, and {broker.disk_mib():.1f} MiB 3 s later"


def background(run: Run) -> Iterator[str]:
    count = 5_000_000 // run.divisor

    def beside_probes(broker: Broker, work: Callable[[], object]) -> str:
        """The probes run for the first two seconds of the work."""
        command = [run.corelay, "bench", "quiet", "--server", f"nats://127.0.0.1:{broker.port}", "--json"]
        since = len(broker.long_turns_us())
        with subprocess.Popen([*command, "--rate", "2000", "--duration", "2s"], stdout=subprocess.PIPE) as probes:
            time.sleep(0.3)
            seconds = timed(work)
            latency = json.loads(probes.communicate()[0])["scenarios"][0]["cases"][0]["latency"]
        shown = ", ".join(f"{name} {latency[name + '_ns'] / 1e6:.2f} ms" for name in ("p50", "p99", "max"))
        return f"{seconds:.1f} s; core {shown}" + (f"; {turns(broker, since)}" if broker.binary == run.corelay else "")

    for binary in filter(None, [run.corelay, run.peer]):
        with run.broker(binary) as broker:
            name, client = Path(binary).name, Client(broker)
            client.create_stream()
            client.fill(
                count + count // 9, lambda number: b"s.%s.%d" % (b"go" if number % 10 else b"stay", number % 1000)
            )
            if binary == run.corelay:
                sends = sorted(bare.replay(broker.files(), broker.cpu))
                over, usual = sum(micros > 1000 for micros in sends), sends[len(sends) // 2]
                yield f"no broker, {len(sends):,} sends of {usual} µs: {over} over 1 ms, the longest {sends[-1]} µs"
            broker.restart_cold()
            client = Client(broker)
            client.create_consumer()
            yield f"{name}, cold replay of {count:,}: " + beside_probes(broker, partial(client.skim, count))
            client = Client(broker)
            client.api("CONSUMER.DELETE.S.C")
            before = broker.disk_mib()
            purge = beside_probes(broker, partial(client.api, "STREAM.PURGE.S", {"filter": "s.go.*"}))
            yield f"{name}, purge of {count:,} by filter: {purge}"
            yield f"{name}, the time after it: " + beside_probes(broker, lambda: time.sleep(5))
            yield f"{name}, compaction: from {before:.0f} to {broker.disk_mib():.0f} MiB"


def objects(run: Run) -> Iterator[str]:
    mib = 1024 // run.divisor
    for flags in ([], ["--compress"]):
        with run.broker() as broker:
            source, copy = broker.folder / "source", broker.folder / "copy"
            with source.open("wb") as file:
                file.writelines(os.urandom(1 << 19).hex().encode() for _ in range(mib))
            command = [os.environ["NATS_CLI"], "--no-context", "--timeout=60s", f"-s127.0.0.1:{broker.port}", "object"]
            nats = partial(subprocess.run, check=True, stdout=subprocess.DEVNULL)
            nats([*command, "add", "FILES", *flags])
            put = timed(partial(nats, [*command, "put", "FILES", source, "--name=it", "--no-progress"]))
            get = timed(partial(nats, [*command, "get", "FILES", "it", "--output", copy, "--no-progress"]))
            assert filecmp.cmp(source, copy, shallow=False)
            kind, peak = "a compressed" if flags else "an", broker.peak_mib()
            yield f"{kind} object of {mib} MiB put in {put:.1f} s and got in {get:.1f} s, peak {peak:.0f} MiB"


def join(run: Run) -> Iterator[str]:
    for binary in filter(None, [run.corelay, run.peer]):
        yield from joining.measure(binary, run.parent, max(1_000_000 // run.divisor, 1))


def main() -> None:
    parts = {part.__name__: part for part in (messages, tables, breadth, churn, background, objects, join)}
    parser = argparse.ArgumentParser(prog="scripts/scale", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)}; all by default")
    parser.add_argument("--corelay", required=True)
    parser.add_argument("--peer", help="a nats-server to measure beside it in background and join")
    parser.add_argument("--store-dir", type=Path, required=True, help="needs 4 GiB")
    parser.add_argument("--divisors", type=int, nargs="+", default=[10, 1])
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"no such part: {', '.join(sorted(unknown))}")
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for name in arguments.parts or parts:
        for divisor in arguments.divisors:
            for line in parts[name](Run(arguments.corelay, arguments.peer, arguments.store_dir, divisor)):
                print(f"{name}: {line}", flush=True)


if __name__ == "__main__":
    main()
