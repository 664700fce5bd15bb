"""A replay with no broker in it, to show how often the machine alone makes a turn long."""

from __future__ import annotations

import multiprocessing
import os
import socket
import time
from pathlib import Path

# About what one turn of a replay sends.
TURN_BYTES = 64 << 10


def drain(listener: socket.socket) -> None:
    connection, buffer = listener.accept()[0], bytearray(1 << 20)
    while connection.recv_into(buffer):
        pass


def replay(files: list[Path], cpu: int) -> list[int]:
    """Reads the files cold and sends them over loopback, on that CPU. Returns each turn's CPU time in microseconds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        reader = multiprocessing.get_context("fork").Process(target=drain, args=(listener,))
        reader.start()
        own_cpus, buffer, turns = os.sched_getaffinity(0), bytearray(TURN_BYTES), []
        os.sched_setaffinity(0, {cpu})
        with socket.create_connection(listener.getsockname()) as connection:
            for path in files:
                with path.open("rb", buffering=0) as file:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                    while file.readinto(buffer):
                        # The read is left out, since a blocking one does the work of the kernel's threads too.
                        started = time.thread_time_ns()
                        connection.sendall(buffer)
                        turns.append((time.thread_time_ns() - started) // 1000)
        os.sched_setaffinity(0, own_cpus)
        reader.join()
    return turns
