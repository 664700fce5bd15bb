"""Where markers and republishing promise more than nats-server's do."""

import subprocess
from pathlib import Path

from jetstream_helpers import SECOND, ok, payload, stream
from linux import peak_memory_mib
from wire import eventually


def test_a_counter_that_expires_leaves_no_marker_and_starts_again(js):
    s = stream(js, allow_msg_counter=True, subject_delete_marker_ttl=60 * SECOND, max_age=SECOND // 5)
    ok(s.publish("s.a", "", {"Nats-Incr": "5"}))
    eventually(lambda: s.state("first_seq") == 2)
    assert ok(s.publish("s.a", "", {"Nats-Incr": "1"}))["val"] == "1"


def test_the_headers_that_a_firing_gains_do_not_make_it_too_large(js):
    s = stream(js, allow_msg_schedules=True, max_msg_size=150)
    plan = {"Nats-Schedule": "@at 2020-01-01T00:00:00Z", "Nats-Schedule-Target": "s.due"}
    ok(s.publish("s.plan." + "x" * 150, "run", plan))
    eventually(lambda: s.state("last_seq") == 2)
    assert (s.get(2)["subject"], payload(s.get(2))) == ("s.due", b"run")


def test_a_republish_is_no_request_to_the_api(js):
    kept = stream(js, "KEPT")
    kept.fill("kept.a")
    s = stream(js, republish={"src": "s.*", "dest": "$JS.API.STREAM.PURGE.$1"})
    sid = s.client.sub("$JS.API.STREAM.PURGE.KEPT")
    ok(s.publish("s.KEPT", ""))
    s.client.next(sid)
    assert kept.stored() == [1]


def test_a_slow_stream_paces_the_one_that_republishes_to_it(start, tmp_path, monkeypatch):
    library = tmp_path / "slow_sync.so"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name("slow_sync.c")], check=True)
    monkeypatch.setenv("LD_PRELOAD", str(library))
    # On io_uring a sync is no call that a library could delay.
    server = start("--io", "epoll", jetstream=True)
    slow = stream(server, "SLOW", max_msgs=1)
    fast = stream(server, storage="memory", max_msgs=1, republish={"src": "s.>", "dest": "slow.>"})
    (server.folder / "slow").touch()
    count, body, before = 512, bytes(256 << 10), peak_memory_mib(server.process.pid)
    fast.client.sock.settimeout(30)
    for _ in range(count):
        fast.client.pub("s.a", body)
    (server.folder / "slow").unlink()
    eventually(lambda: slow.state("last_seq") == count, 30)
    assert peak_memory_mib(server.process.pid) - before < 85
