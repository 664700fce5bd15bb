"""Writes a capture of a given shape and size: one block of whole connections, repeated.

Usage: shapes.py SHAPE MEGABYTES FILE
"""

import random
import struct
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

CLIENT, SERVER = 0, 1
FIN, SYN, ACK = 0x01, 0x02, 0x10
MSS = 1448
HEADERS = struct.Struct(">12xHBxH4xBB2xIIHHIIBBH4x")
INFO = (
    b'INFO {"server_id":"%s","server_name":"one","version":"2.15.1","proto":1,"go":"go1.26","host":"0.0.0.0",'
    b'"port":4222,"headers":true,"max_payload":1048576,"jetstream":true,"client_id":7,"client_ip":"10.0.0.9"}\r\n'
) % (b"N" * 56)
CONNECT = (
    b'CONNECT {"verbose":false,"pedantic":false,"user":"ann","pass":"secret","tls_required":false,"name":"orders",'
    b'"lang":"go","version":"1.50.0","protocol":1,"echo":true,"headers":true,"no_responders":true}\r\nPING\r\n'
)
Frames = Iterator[bytes]


class Connection:
    def __init__(self, number: int) -> None:
        self.ends = [(0x0A01_0000 + number, 50000), (0x0A00_0001, 4222)]
        self.seqs = [random.getrandbits(31), random.getrandbits(31)]

    def frame(self, end: int, data: bytes, flags: int = ACK) -> bytes:
        (source, source_port), (destination, destination_port) = self.ends[end], self.ends[1 - end]
        ip = (0x0800, 0x45, 40 + len(data), 64, 6, source, destination)
        tcp = (source_port, destination_port, self.seqs[end], self.seqs[1 - end], 0x50, flags, 65535)
        self.seqs[end] += len(data) + bool(flags & (SYN | FIN))
        return HEADERS.pack(*ip, *tcp) + data

    def send(self, end: int, data: bytes, segment_bytes: int = MSS) -> Frames:
        return (self.frame(end, data[at : at + segment_bytes]) for at in range(0, len(data), segment_bytes))

    def open(self) -> Frames:
        yield from (self.frame(CLIENT, b"", SYN), self.frame(SERVER, b"", SYN | ACK), self.frame(CLIENT, b""))
        yield from (self.frame(SERVER, INFO), self.frame(CLIENT, CONNECT), self.frame(SERVER, b"PONG\r\n"))

    def close(self) -> Frames:
        return (self.frame(end, b"", FIN | ACK) for end in (CLIENT, SERVER))


def at_once(count: int, talk: Callable[[int, Connection], Frames]) -> Frames:
    """`count` connections that take turns, a frame each."""

    def life(number: int) -> Frames:
        connection = Connection(number)
        yield from connection.open()
        yield from talk(number, connection)
        yield from connection.close()

    lives = [life(number) for number in range(count)]
    while frames := [frame for life in lives if (frame := next(life, None))]:
        yield from frames


def small(_: int, connection: Connection) -> Frames:
    for end, line in (CLIENT, b"PUB bench 16"), (SERVER, b"MSG bench 1 16"):
        yield from connection.send(end, (line + b"\r\n0123456789abcdef\r\n") * 100_000, 32_000)


def requests(number: int, connection: Connection) -> Frames:
    for request in range(50):
        inbox = b"_INBOX.%022d.%d" % (number, request)
        yield connection.frame(CLIENT, b'HPUB price %s 25 35\r\nNATS/1.0\r\nTrace: 1234\r\n\r\n{"sku":12}\r\n' % inbox)
        yield connection.frame(SERVER, b"MSG %s 1 4\r\n9.99\r\n" % inbox)


def large(_: int, connection: Connection) -> Frames:
    return connection.send(CLIENT, b"PUB files 1000000\r\n%s\r\n" % random.randbytes(1_000_000))


def brief(number: int, connection: Connection) -> Frames:
    yield connection.frame(CLIENT, b"PUB devices.%d _INBOX.%d 2\r\nup\r\n" % (number, number))


def lossy(number: int, connection: Connection) -> Frames:
    messages = (b"MSG logs.%d.%d 1 1000\r\n%s\r\n" % (number, count, b"x" * 1000) for count in range(200))
    return (frame for frame in connection.send(SERVER, b"".join(messages)) if random.random() > 0.01)


SHAPES: dict[str, tuple[int, Callable[[int, Connection], Frames]]] = {
    "small": (4, small),
    "requests": (1000, requests),
    "large": (50, large),
    "connections": (45_000, brief),
    "lossy": (200, lossy),
}


def write(shape: str, megabytes: int, path: Path) -> None:
    random.seed(1)
    records = enumerate(at_once(*SHAPES[shape]))
    block = b"".join(struct.pack("<4I", 1, at, len(frame), len(frame)) + frame for at, frame in records)
    with path.open("wb") as file:
        file.write(struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 1 << 18, 1))
        while file.tell() < megabytes * 1_000_000:
            file.write(block)


if __name__ == "__main__":
    write(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
