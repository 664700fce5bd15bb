"""Reads, damages and checks the files of a stopped corelay, by the layout in docs/reference/store-format.md."""

import os
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

MESSAGE, INDEX, REMOVED, NOTE = 1, 3, 5, 8


def check_command(directory: Path) -> list[str]:
    return [os.environ["SERVER_BIN"], "store", "check", str(directory)]


def contents(folder: Path) -> dict[Path, tuple[bytes | bool, int]]:
    return {path: (path.is_file() and path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*")}


def check(directory: Path) -> tuple[int, str]:
    """The exit status and the output of a check, which must change nothing."""
    before = contents(directory)
    result = subprocess.run(check_command(directory), capture_output=True, text=True, timeout=60)
    assert contents(directory) == before
    assert (result.stdout if result.returncode == 2 else result.stderr) == ""
    return result.returncode, result.stdout + result.stderr


def records(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """The offset, kind and body of each record."""
    data, offset = path.read_bytes(), 32
    while data[offset : offset + 16].strip(b"\0"):
        length, kind = struct.unpack_from("<IB", data, offset + 8)
        yield offset, kind, data[offset + 16 : offset + 16 + length]
        offset += 16 + length


def find(folder: Path, pattern: str, kind: int, seq: int | None = None) -> tuple[Path, int]:
    """The file and offset of the last such record."""
    found = [
        (path, offset)
        for path in sorted(folder.glob(pattern))
        for offset, its_kind, body in records(path)
        if its_kind == kind and (seq is None or body.startswith(struct.pack("<Q", seq)))
    ]
    return found[-1]


def overwrite(path: Path, offset: int, data: bytes) -> None:
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


def flip(path: Path, offset: int) -> None:
    overwrite(path, offset, bytes([path.read_bytes()[offset] ^ 0x10]))


def unpack_small_store(folder: Path) -> Path:
    """The first four streams of the archive of format 2, in which nothing expires or fires."""
    archive = Path(__file__).parents[1] / "fixtures/store-2.tar.xz"
    members = ["store/jetstream/corelay.json", "store/jetstream/reserve"]
    members += [f"store/jetstream/streams/{number:08}" for number in range(1, 5)]
    subprocess.run(["tar", "-xf", archive, "--no-same-owner", "-C", folder, *members], check=True)
    return folder / "store"
