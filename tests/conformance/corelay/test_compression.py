"""`compression: s2` on a real disk."""

import os
import signal
import subprocess

from jetstream_helpers import ok, payload, restart, seqs, stream
from wire import eventually


def allocated(folder):
    try:
        return sum(path.stat().st_blocks * 512 for path in folder.iterdir())
    except FileNotFoundError:
        return allocated(folder)


def body(seq):
    return b'{"order": %d, "state": "paid", "currency": "EUR"}\n' % seq * 1000


def test_an_idle_stream_shrinks_once_it_is_turned_on_and_serves_the_same(js):
    s, folder = stream(js), js.folder / "store/jetstream/streams/00000001"
    for seq in range(1, 61):
        ok(s.publish("s.a", body(seq)))
    size = s.state("bytes")
    assert allocated(folder) > size
    ok(s.update(compression="s2"))
    eventually(lambda: allocated(folder) < size / 6, 20)
    ok(s.api("MSG.DELETE", {"seq": 30}))
    restart(js, signal.SIGKILL, s)
    assert payload(s.get(45)) == body(45)
    delivered = s.consumer().take(59)
    assert [msg.data for msg in delivered] == [body(seq) for seq in seqs(delivered)]
    assert seqs(delivered) == [*range(1, 30), *range(31, 61)]

    js.stop(signal.SIGINT)
    pack = max(folder.glob("*.zpack"), key=lambda path: path.stat().st_size)
    data = bytearray(pack.read_bytes())
    data[9000] ^= 1
    pack.write_bytes(data)
    command = [os.environ["SERVER_BIN"], "store", "check", js.folder / "store"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 1 and f"{pack.name} has a damaged page at byte 8192" in result.stdout
    assert "lost" not in result.stdout
