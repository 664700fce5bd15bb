"""`corelay dissect` as a command: its statuses, its errors, and pipes on both sides."""

import os
import signal
import struct
import subprocess

import pytest

DISSECT = [os.environ["SERVER_BIN"], "dissect"]
HEADER = struct.pack("<IHHiIII", 0xA1B2C3D4, 2, 4, 0, 0, 65535, 101)
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def record(data, seq=0, port=4222):
    ip = struct.pack(">BBHIBBH4s4s", 0x45, 0, 40 + len(data), 0, 64, 6, 0, b"\x0a\0\0\1", b"\x0a\0\0\2")
    packet = ip + struct.pack(">HHIIBBHI", 50000, port, seq, 0, 0x50, 0x10, 65535, 0) + data
    return struct.pack("<4I", 1, 0, len(packet), len(packet)) + packet


def run(*arguments, capture=b""):
    result = subprocess.run([*DISSECT, *arguments], input=capture, capture_output=True, timeout=60, check=False)
    return result.returncode, result.stdout.decode().splitlines(), result.stderr.decode().splitlines()


def test_flags_select_and_a_truncated_file_is_only_a_warning(tmp_path):
    sent = record(b"PUB a.b 0\r\n\r\nPUB a.c 1\r\nx\r\nPUB d 1\r\nx\r\n", port=9000)
    (tmp_path / "cut.pcap").write_bytes(HEADER + sent + sent[:30])
    status, lines, warnings = run(
        tmp_path / "cut.pcap", "--port", "9000", "--subject", "a.*", "-Y", "nats.body.length>0"
    )
    assert (status, warnings) == (0, ["corelay: warning: the capture is truncated after frame 1"])
    assert [line.split()[6:] for line in lines] == [["PUB", "a.c", "bytes=1"]]


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ([__file__], "not a pcap or pcapng capture"),
        (["no\nsuch"], r"cannot read no\nsuch: No such file"),
        (["/"], "Is a directory"),
        (["-"], "standard input: it is empty"),
        (["-", "-Y", "nats.subjet"], "did you mean `nats.subject`?"),
        (["-", "-Y", 'nats.subject matches "("'], "bad filter: bad regular expression"),
        (["-", "--subject", "a.>.b"], "bad subject `a.>.b`"),
    ],
)
def test_an_error_is_one_line(arguments, problem):
    status, lines, (error,) = run(*arguments)
    assert (status, lines) == (1, []) and problem in error


def test_a_live_capture_is_listed_packet_by_packet_until_the_reader_leaves():
    with subprocess.Popen([*DISSECT, "-"], bufsize=0, **PIPES) as process:
        process.stdin.write(HEADER + record(b"PING\r\n"))
        assert process.stdout.readline().endswith(b" PING\n")
        process.stdout.close()
        process.stdin.write(record(b"PONG\r\n", seq=6))
        assert (process.wait(60), process.stderr.read()) == (0, b"")


def test_an_interrupt_still_gives_the_sums():
    with subprocess.Popen([*DISSECT, "--stats", "-"], bufsize=0, **PIPES) as process:
        process.stdin.write(HEADER + record(b"?\r\nPING\r\n"))
        assert b"skipped 3 bytes" in process.stderr.readline()
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert process.stdout.read().splitlines()[1].split() == [b"PING", b"1", b"1", b"0", b"6"]


def test_output_that_cannot_be_written_is_an_error():
    with open("/dev/full", "wb") as full:
        streams = {"input": HEADER + record(b"PING\r\n"), "stdout": full, "stderr": subprocess.PIPE}
        result = subprocess.run([*DISSECT, "-"], timeout=60, check=False, **streams)
    assert result.returncode == 1 and result.stderr.startswith(b"corelay: cannot write the output: No space")
