"""What the kernel says about a broker process, and what it can deny one."""

import ctypes
import errno
import os
import re
import struct
import time
from pathlib import Path

LIBC = ctypes.CDLL(None, use_errno=True)
SYS_IO_URING_SETUP = 425  # The same on every architecture.
PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, SECCOMP_MODE_FILTER = 22, 38, 2
SECCOMP_RET_ERRNO, SECCOMP_RET_ALLOW = 0x0005_0000, 0x7FFF_0000
BPF_LOAD_WORD, BPF_JUMP_IF_EQUAL, BPF_RETURN = 0x20, 0x15, 0x06


def peak_memory_mib(pid: int) -> float:
    """The most that the process has had resident."""
    match = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    assert match, "the process has exited"
    return int(match[1]) / 1024


def cpu_share(pid: int, seconds: float = 1.0) -> float:
    """The share of one CPU that the process uses over the next `seconds`."""

    def used_seconds() -> float:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    before, began = used_seconds(), time.monotonic()
    time.sleep(seconds)
    return (used_seconds() - before) / (time.monotonic() - began)


def io_uring_allowed() -> bool:
    """Whether this process may set up a ring."""
    params = ctypes.create_string_buffer(120)
    ring: int = LIBC.syscall(ctypes.c_long(SYS_IO_URING_SETUP), ctypes.c_long(1), params)
    if ring >= 0:
        os.close(ring)
    return ring >= 0


def forbid_io_uring() -> None:
    """Makes io_uring_setup fail with EPERM in this process and all that it runs, as Docker's default profile does."""
    steps = [
        (BPF_LOAD_WORD, 0, 0, 0),  # The system call's number.
        (BPF_JUMP_IF_EQUAL, 0, 1, SYS_IO_URING_SETUP),
        (BPF_RETURN, 0, 0, SECCOMP_RET_ERRNO | errno.EPERM),
        (BPF_RETURN, 0, 0, SECCOMP_RET_ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = ctypes.create_string_buffer(struct.pack("HP", len(steps), ctypes.addressof(code)))
    _prctl(PR_SET_NO_NEW_PRIVS, 1, 0)
    _prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, ctypes.addressof(program))
    assert not io_uring_allowed()


def _prctl(option: int, first: int, second: int) -> None:
    if LIBC.prctl(option, *map(ctypes.c_ulong, (first, second, 0, 0))) != 0:
        raise OSError(ctypes.get_errno(), "prctl failed")
