"""Compares corelay with nats-server as a new user would: with the official `nats bench`, and both on their defaults.

The server has one CPU and the load another. Each run gets a fresh server, and the two servers take turns.
"""

from __future__ import annotations

import argparse
import json
import math
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import median
from typing import TypeVar

import loads
from pinned import PATIENCE_SECONDS, RunError, Server, fresh_folder, start

T = TypeVar("T")
# A multiple of every row's clients, so that they share the messages evenly.
COUNT_MIN = 16
BARE_SYNCS = 1000


@dataclass(frozen=True)
class Row:
    title: str
    # The ratio must be at least this for a rate, and at most this for a time.
    target: float
    # Messages or streams in one run.
    count: int
    # What follows `nats bench`, and the stream that it fills. The rows without them measure times.
    words: str = ""
    stream: str = "benchstream"


ROWS = {
    "sync-1": Row("nats bench js pub sync, 1 client", 0.5, 10_000, "js pub sync bench --create"),
    "sync-16": Row("nats bench js pub sync, 16 clients", 0.7, 48_000, "js pub sync bench --create --clients=16"),
    "kv-put": Row("nats bench kv put, 16 clients", 0.85, 48_000, "kv put --clients=16", "KV_benchbucket"),
    "async": Row("nats bench js pub async", 1.3, 200_000, "js pub async bench --create"),
    "create": Row("STREAM.CREATE of a file stream", 1.5, 208),
    "floor": Row("One waiting publisher, to its floor", 1.15, 4_000),
}


@dataclass(frozen=True)
class Result:
    """A row's figures, round by round: messages a second, or nanoseconds."""

    row: Row
    measured: list[float]
    reference: list[float]
    remark: str = ""

    @property
    def ratio(self) -> float:
        return median(self.measured) / median(self.reference)

    @property
    def is_met(self) -> bool:
        return self.ratio >= self.row.target if self.row.words else self.ratio <= self.row.target

    def cells(self) -> list[str]:
        show = "{:,.0f}/s".format if self.row.words else micros
        ratios = [ours / theirs for ours, theirs in zip(self.measured, self.reference, strict=True)]
        noise = " (within noise)" if len(ratios) > 1 and min(ratios) <= self.row.target <= max(ratios) else ""
        return [
            self.row.title,
            show(median(self.measured)),
            show(median(self.reference)),
            f"{self.ratio:.2f}",
            f"{min(ratios):.2f} to {max(ratios):.2f}",
            f"{'≥' if self.row.words else '≤'} {self.row.target}",
            ("met" if self.is_met else "MISSED") + noise,
        ]


def micros(nanoseconds: float) -> str:
    return f"{nanoseconds / 1000:,.0f} µs"


def table(results: list[Result]) -> str:
    rows = [["Row", "corelay", "Against", "Ratio", "Rounds", "Target", "Result"], *map(Result.cells, results)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligns = [str.ljust, *[str.rjust] * (len(widths) - 2), str.ljust]
    lines = (zip(aligns, row, widths, strict=True) for row in rows)
    return "\n".join("  ".join(align(cell, width) for align, cell, width in line).rstrip() for line in lines)


def rounds(options: argparse.Namespace, binaries: list[str], load: Callable[[Server], T]) -> list[list[T]]:
    """Each binary's figures. Each round starts with another one, so that none always follows the same."""
    figures: list[list[T]] = [[] for _ in binaries]
    for number in range(options.runs):
        for turn in range(len(binaries)):
            index = (number + turn) % len(binaries)
            try:
                with start(binaries[index], options.server_cpu, options.store_dir) as server:
                    figures[index].append(load(server))
            except (RunError, OSError, subprocess.TimeoutExpired) as error:
                raise RunError(f"{binaries[index]}: {error}") from error
    return figures


def measure(name: str, options: argparse.Namespace) -> Result:
    row, both = ROWS[name], [options.corelay, options.peer]
    count = math.ceil(row.count * options.scale / COUNT_MIN) * COUNT_MIN
    if name == "floor":
        (runs,) = rounds(options, [options.corelay], lambda server: loads.floor(server, count))
        round_trip, sync = median(run.round_trip_ns for run in runs), median(run.sync_ns for run in runs)
        remark = f"The floor is corelay's core round trip, {micros(round_trip)}, plus a bare sync, {micros(sync)}."
        return Result(row, [run.ack_ns for run in runs], [run.round_trip_ns + run.sync_ns for run in runs], remark)
    if name == "create":
        ours, theirs = rounds(options, both, lambda server: loads.stream_creation_ns(server, count))
    else:
        ours, theirs = rounds(options, both, lambda it: loads.nats_bench(it, options.cli, row.words, row.stream, count))
    return Result(row, ours, theirs)


def output_of(*command: str) -> str:
    try:
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, timeout=PATIENCE_SECONDS).strip()
    except (OSError, subprocess.SubprocessError) as error:
        raise RunError(f"cannot run {command[0]}: {error}") from error


def conditions(options: argparse.Namespace) -> dict[str, str]:
    found = {
        "Server": output_of(options.corelay, "-v"),
        "Peer": output_of(options.peer, "-v"),
        "nats": output_of(options.cli, "--version"),
        "Method": f"medians of {options.runs} interleaved runs with {loads.PAYLOAD_BYTES} B payloads; "
        f"servers on CPU {options.server_cpu}, load on CPU {options.load_cpu}",
        "Stores": "on " + output_of("df", "--output=fstype", str(options.store_dir)).split()[-1],
    }
    tuning = (name for name in os.environ if name.startswith("CORELAY_") or name in ("GOGC", "GOMAXPROCS"))
    if names := ", ".join(sorted(tuning)):
        found["Not on defaults"] = f"the environment sets {names}"
    return found


def parse_options() -> argparse.Namespace:
    cpus = sorted(os.sched_getaffinity(0))
    parser = argparse.ArgumentParser(prog="scripts/bench official", description=__doc__, allow_abbrev=False)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(ROWS)}; all by default")
    parser.add_argument("--corelay", required=True, metavar="BINARY")
    parser.add_argument("--peer", required=True, metavar="BINARY", help="nats-server")
    parser.add_argument("--cli", required=True, metavar="BINARY", help="the nats command")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="gets official.json")
    parser.add_argument("--store-dir", type=Path, metavar="DIR", help="should be on a disk; --out by default")
    parser.add_argument("--runs", type=int, default=5, metavar="N", help="of each server in each row; 5 by default")
    parser.add_argument("--scale", type=float, default=1, metavar="FACTOR", help="multiplies the length of each run")
    parser.add_argument("--server-cpu", type=int, choices=cpus, default=cpus[0], metavar="CPU")
    parser.add_argument("--load-cpu", type=int, choices=cpus, default=cpus[-1], metavar="CPU")
    parser.add_argument("--check", action="store_true", help="exit with 1 if a target is missed")
    options = parser.parse_intermixed_args()
    if unknown := [name for name in options.rows if name not in ROWS]:
        parser.error(f"no such row: {', '.join(unknown)}; the rows are {', '.join(ROWS)}")
    # Beyond that scale, the longest row would overflow the stream that `nats bench` makes.
    if options.runs < 1 or not 0 < options.scale <= 20:
        parser.error("--runs must be 1 or more, and --scale above 0 and at most 20")
    options.store_dir = (options.store_dir or options.out).absolute()
    return options


def run(options: argparse.Namespace) -> list[Result]:
    for folder in (options.out, options.store_dir):
        folder.mkdir(parents=True, exist_ok=True)
    os.sched_setaffinity(0, {options.load_cpu})
    found, results, syncs_ns = conditions(options), {}, []
    for name in dict.fromkeys(options.rows or ROWS):
        print(f"official: {name}", file=sys.stderr)
        # Beside each row, since a disk's speed drifts.
        with fresh_folder(options.store_dir) as folder:
            syncs_ns.append(median(loads.bare_syncs_ns(folder, options.server_cpu, BARE_SYNCS)))
        results[name] = measure(name, options)
    found["Bare sync"] = f"{micros(median(syncs_ns))} ({micros(min(syncs_ns))} to {micros(max(syncs_ns))} by row)"

    print(*(f"{name}: {value}" for name, value in found.items()), sep="\n")
    print(f"\n{table(list(results.values()))}\n")
    print("Ratios are to the peer, except for the floor. Rounds gives the lowest and highest ratio of a single round.")
    print("".join(f"{result.remark}\n" for result in results.values() if result.remark), end="")
    rows = {name: asdict(result) | {"ratio": result.ratio, "met": result.is_met} for name, result in results.items()}
    saved = {"conditions": found, "bare_sync_ns": median(syncs_ns), "rows": rows}
    (options.out / "official.json").write_text(json.dumps(saved, indent=2) + "\n")
    return list(results.values())


def main() -> None:
    options = parse_options()
    # As after Ctrl-C, the server is then stopped and its store removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        missed = [result.row.title for result in run(options) if not result.is_met]
    except (RunError, OSError) as error:
        sys.exit(f"scripts/bench official: {error}")
    except KeyboardInterrupt:
        sys.exit("scripts/bench official: interrupted")
    if missed and options.check:
        sys.exit(f"scripts/bench official: missed: {'; '.join(missed)}")


if __name__ == "__main__":
    main()
