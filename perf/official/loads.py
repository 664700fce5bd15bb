"""What one run of each row does to a fresh server. Each checks that the server stored what it acknowledged."""

from __future__ import annotations

import os
import re
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median

from pinned import HOST, Client, RunError, Server, connect, on_cpu

PAYLOAD_BYTES = 128
CLI_SECONDS_MAX = 600
# As in the disk probe of `corelay bench`.
SYNC_WRITE_BYTES = 256
SYNC_FILE_BYTES = 4 << 20
PAGE_BYTES = 4096
# The three times of the floor are taken in turns of this many, so that all of them see the same machine.
TURN_REQUESTS = 200


def nats_bench(server: Server, cli: str, words: str, stream: str, messages: int) -> float:
    """The messages a second that `nats bench` reports for all its clients together."""
    command = [cli, "--no-context", f"--server={HOST}:{server.port}", "bench", *words.split()]
    command += [f"--size={PAYLOAD_BYTES}", f"--msgs={messages}", "--no-progress"]
    # The user's own logins and proxies are not for this server.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NATS_")}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=CLI_SECONDS_MAX)
    rate = re.search(r" stats: ([\d,]+) msgs/sec", done.stdout)
    if done.returncode or not rate:
        raise RunError(f"`nats bench {words}` gave no rate:\n{done.stdout}{done.stderr}")
    with connect(server) as client:
        stored = client.jetstream(f"$JS.API.STREAM.INFO.{stream}")[0]["state"]["last_seq"]
    if stored != messages:
        raise RunError(f"it stored {stored} of the {messages} messages of `nats bench {words}`")
    return float(rate[1].replace(",", ""))


def stream_creation_ns(server: Server, streams: int) -> float:
    """The mean time to the answer, so that one slow request counts too."""
    with connect(server) as client:
        client.create_stream("warm-up")
        return fmean(client.create_stream(f"S{number}") for number in range(streams))


def bare_syncs_ns(folder: Path, cpu: int, count: int) -> list[int]:
    """The times of small overwrites, each with its `fdatasync`."""
    path, record, times = folder / "bare-sync", os.urandom(SYNC_WRITE_BYTES), []
    with on_cpu(cpu), os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT), "wb", buffering=0) as file:
        # The blocks are written, not just reserved, so that no timed sync has to change the file's metadata.
        if path.stat().st_size == 0:
            file.writelines(os.urandom(PAGE_BYTES) for _ in range(SYNC_FILE_BYTES // PAGE_BYTES))
            os.fsync(file.fileno())
        for number in range(count):
            began = time.perf_counter_ns()
            os.pwrite(file.fileno(), record, number * SYNC_WRITE_BYTES % SYNC_FILE_BYTES)
            os.fdatasync(file.fileno())
            times.append(time.perf_counter_ns() - began)
    return times


@dataclass(frozen=True)
class Floor:
    """The median times of one waiting publisher, and of the two things that a durable ack cannot do without."""

    ack_ns: float
    round_trip_ns: float
    sync_ns: float


def floor(server: Server, publishes: int) -> Floor:
    payload = b"x" * PAYLOAD_BYTES
    acks: list[int] = []
    round_trips: list[int] = []
    syncs: list[int] = []
    with connect(server) as client:
        client.create_stream("S")
        while (count := min(TURN_REQUESTS, publishes - len(acks))) > 0:
            for _ in range(count):
                ack, elapsed_ns = client.jetstream("S", payload)
                acks.append(elapsed_ns)
                if ack["seq"] != len(acks):
                    raise RunError(f"it acknowledged publish {len(acks)} as {ack['seq']}")
            round_trips += (client.request(Client.INBOX, payload)[1] for _ in range(count))
            syncs += bare_syncs_ns(server.folder, server.cpu, count)
    return Floor(median(acks), median(round_trips), median(syncs))
