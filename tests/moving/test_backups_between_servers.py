"""Backups that the nats command takes move between corelay and nats-server, in both directions."""

import os
import subprocess
from itertools import pairwise

from jetstream_helpers import SECOND, Consumer, Stream, attempt, both_storages, ok, stream


def nats(server, *arguments):
    command = [os.environ["NATS_CLI"], "--no-context", "-s", f"127.0.0.1:{server.port}", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 0, result.stdout + result.stderr


@both_storages
def test_a_backup_goes_from_nats_server_through_two_corelays_and_back(peer, start, tmp_path, storage):
    first = peer()
    s = stream(first, storage=storage)
    for number in range(1, 9):
        ok(
            s.publish(
                f"s.{number}", os.urandom(20_000) + b"abc" * 10 ** number.bit_count(), {"Nats-Msg-Id": str(number)}
            )
        )
    ok(s.remove(3)), ok(s.remove(8))
    c = s.consumer(ack_wait=3600 * SECOND)
    held = c.take(3)
    c.ack(held[1])
    messages, positions = s.messages(), (c.position("delivered"), c.position("ack_floor"))
    route = [first, start(jetstream=True), start(jetstream=True), first]
    for leg, (one, other) in enumerate(pairwise(route)):
        nats(one, "stream", "backup", "S", tmp_path / f"backup{leg}", "--no-progress")
        ok(Stream(one.client()).api("DELETE"))
        nats(other, "stream", "restore", tmp_path / f"backup{leg}", "--no-progress")
        s, c = Stream(other.client()), Consumer(other.client())
        assert (s.messages(), s.span()) == (messages, (6, 1, 8))
        assert (c.position("delivered"), c.position("ack_floor")) == positions
        assert c.info("num_ack_pending", "num_pending") == (2, 3)
        assert other is first or s.publish_id("s.1", "7")["duplicate"]
    assert attempt(c.one()) == (1, 5)
