"""Prints a Markdown table of the speed and peak memory of `corelay dissect`, and fails if one misses its target."""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import shapes

MEGABYTES_PER_SECOND_MIN = 200
MEBIBYTES_MAX = 100
FORMS = {
    "summary": [],
    "json": ["--json"],
    "tree": ["-V"],
    "stats": ["--stats"],
    "filter": ["-Y", 'nats.header.name == "LUNCH" or nats.subject contains "orders"'],
}


def measure(command: list[str], capture: Path) -> tuple[float, float]:
    """MB/s and MiB. The kernel counts a child from this process's size, so the memory is never below that."""
    started = time.monotonic()
    process = subprocess.Popen([*command, capture], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    seconds = time.monotonic() - started
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"{process.args!r} ended with status {process.returncode}")
    return capture.stat().st_size / 1e6 / seconds, usage.ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", metavar="SHAPE", help=", ".join(shapes.SHAPES))
    parser.add_argument("--corelay", required=True)
    parser.add_argument("--dir", type=Path, required=True, help="where the captures are written")
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=list(FORMS))
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--keep", action="store_true", help="keep the captures, and use those that were kept")
    options = parser.parse_args()
    if unknown := set(options.shapes) - set(shapes.SHAPES):
        parser.error(f"unknown shapes: {', '.join(sorted(unknown))}")

    print(f"| Capture | {' | '.join(options.forms)} |\n|{' --- |' * (1 + len(options.forms))}")
    results = []
    for shape in options.shapes or shapes.SHAPES:
        capture = options.dir / f"{shape}-{options.megabytes}.pcap"
        try:
            if not (options.keep and capture.exists()):
                # In a process of its own, so that this one stays small.
                subprocess.run([sys.executable, shapes.__file__, shape, str(options.megabytes), capture], check=True)
            row = [measure([options.corelay, "dissect", *FORMS[form]], capture) for form in options.forms]
        finally:
            if not options.keep:
                capture.unlink(missing_ok=True)
        cells = " | ".join(f"{speed:,.0f} MB/s, {memory:.0f} MiB" for speed, memory in row)
        print(f"| `{shape}` | {cells} |", flush=True)
        results += row
    if any(speed < MEGABYTES_PER_SECOND_MIN or memory >= MEBIBYTES_MAX for speed, memory in results):
        sys.exit(f"The target is at least {MEGABYTES_PER_SECOND_MIN} MB/s in under {MEBIBYTES_MAX} MiB.")


if __name__ == "__main__":
    main()
