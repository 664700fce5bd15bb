"""/latencyz: a planted cause is blamed on the right stage, by a margin that no busy machine closes."""

import os
import re
import signal
import socket
import statistics
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families

from jetstream_helpers import stream
from wire import HOST, TIMEOUT, eventually

MS = 1_000_000


@pytest.fixture
def timed(start):
    """`timed(*flags, shards=1)` starts a broker that samples every message."""
    return lambda *flags, shards=1, **more: start(
        "--latency_sampling", "all", "--shards", str(shards), *flags, monitor=True, **more
    )


@pytest.fixture
def preloaded(timed, tmp_path, monkeypatch):
    """`preloaded(source)` starts one with that library. It uses epoll: on io_uring there is no call to intercept."""

    def begin(source, **more):
        library = tmp_path / "preloaded.so"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name(source)], check=True)
        monkeypatch.setenv("LD_PRELOAD", str(library))
        return timed("--io", "epoll", **more)

    return begin


def cid(client):
    return client.info["client_id"]


def samples(server, publisher, count):
    """The publisher's first `count` samples. A client may have its message a moment before that is logged."""

    def logged():
        shards = range(server.monitor("/latencyz/samples?limit=1")["shards"])
        pages = [server.monitor(f"/latencyz/samples?shard={shard}") for shard in shards]
        return [it for page in pages for it in page["messages"] if it["cid"] == cid(publisher)]

    eventually(lambda: len(logged()) >= count)
    return sorted(logged(), key=lambda it: it["ordinal"])[:count]


def share(message, stage):
    return message["stages_ns"].get(stage, 0) / message["total_ns"]


def mostly(message):
    return max(message["stages_ns"], key=message["stages_ns"].get)


def await_timestamps(server, client):
    """The kernel starts to stamp packets a little after the first socket asks. Returns the messages that it took."""
    client.sub("warm")
    for count in range(1, 1000):
        client.pub("warm")
        client.next()
        if "socket" in samples(server, client, count)[-1]["stages_ns"]:
            return count
    pytest.fail("no message had the kernel's timestamp")


def freeze(server):
    server.send_signal(signal.SIGSTOP)
    os.waitpid(server.process.pid, os.WUNTRACED)


def refusal(server, path):
    with pytest.raises(urllib.error.HTTPError) as caught:
        server.monitor(path)
    assert caught.value.code == 400
    return caught.value.read().decode()


@pytest.mark.parametrize("size", [10, 20_000], ids=["quiet", "streaming"])
def test_a_stopped_process_is_blamed_on_the_socket(timed, size):
    server = timed()
    client = server.client()
    count = await_timestamps(server, client)
    for _ in range(3):
        client.pub("warm", "x" * size)
        client.next()
    cursor = server.monitor("/latencyz?since=start")["cursor"]
    time.sleep(0.05)
    freeze(server)
    sent_ns = time.monotonic_ns()
    client.pub("warm", "x" * size)
    time.sleep(0.5)
    server.send_signal(signal.SIGCONT)
    client.next()

    message = samples(server, client, count + 4)[-1]
    assert sent_ns - MS <= message["start_ns"] < message["start_ns"] + message["total_ns"] <= time.monotonic_ns()
    assert sum(message["stages_ns"].values()) == message["total_ns"] >= 490 * MS
    assert mostly(message) == "socket" and message["stages_ns"]["socket"] > 400 * MS
    (shard,) = server.monitor(f"/latencyz?since={cursor}")["shards"]
    assert [it["mostly"] for it in shard["slowest_messages"]] == ["socket"]
    assert max(shard["stages_ns"], key=lambda stage: shard["stages_ns"][stage]["p99"]) == "socket"


def test_a_stop_shows_even_if_the_client_keeps_sending(timed):
    server = timed()
    client = server.client()
    count = await_timestamps(server, client)
    freeze(server)
    for _ in range(100):
        client.pub("warm", "x" * 500)
        time.sleep(0.005)
    server.send_signal(signal.SIGCONT)
    first = samples(server, client, count + 1)[-1]
    assert first["stages_ns"]["socket"] > 250 * MS


def test_a_shard_that_is_stopped_as_it_polls_a_socket_is_recorded_as_off_the_cpu(preloaded):
    server = preloaded("stop_in_read.c")
    client = server.client()
    count = await_timestamps(server, client)
    (server.folder / "stop").touch()
    client.send("PONG\r\n")
    eventually(lambda: not (server.folder / "stop").exists())
    os.waitpid(server.process.pid, os.WUNTRACED)
    client.pub("warm")
    time.sleep(0.5)
    server.send_signal(signal.SIGCONT)
    assert mostly(samples(server, client, count + 1)[-1]) == "socket"
    turn = server.monitor("/latencyz")["shards"][0]["slowest_turns"][0]
    assert turn["wall_ns"] >= turn["off_cpu_ns"] >= 490 * MS > 10 * turn["cpu_ns"]


def test_a_slow_disk_is_blamed_on_the_sync(preloaded):
    server = preloaded("slow_sync.c", shards=2, jetstream=True)
    stream(server).fill("s.a")
    clients = {cid(client): client for client in (server.client() for _ in range(4))}
    by_shard = {it["shard"]: it["cid"] for it in server.monitor("/connz")["connections"] if it["cid"] in clients}
    (server.folder / "slow").touch()
    acks = []
    for client in map(clients.get, by_shard.values()):
        assert "seq" in client.request("s.a").json()
        acks += samples(server, client, 1)
    for ack in acks:
        assert ack["is_answer"] and ack["receiver_cid"] == ack["cid"]
        assert ack["stages_ns"]["sync"] >= 190 * MS and mostly(ack) == "sync"
        assert sum(ack["stages_ns"].values()) == ack["total_ns"]
    assert {"ring" in ack["stages_ns"] for ack in acks} == {True, False}


def test_a_slow_reader_is_blamed_on_its_output(timed):
    server = timed(shards=2)
    publisher, slow = server.client(), server.client()
    slow.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
    slow.sub("feed")
    for _ in range(24):
        publisher.pub("feed", "x" * 1_000_000)
        publisher.flush()
    for _ in range(24):
        time.sleep(0.03)
        slow.next()
    last = samples(server, publisher, 24)[-1]
    assert last["receiver_cid"] == cid(slow) and mostly(last) == "output" and last["stages_ns"]["output"] > 100 * MS
    assert server.monitor("/latencyz")["shards"][last["shard"]]["slowest_messages"][0]["mostly"] == "output"


def test_a_huge_fan_out_is_blamed_on_routing(timed):
    server = timed("-D")
    publisher, crowd = server.client(), server.client()
    for first in range(0, 30_000, 2000):
        crowd.send("".join(f"SUB a {sid}\r\n" for sid in range(first, first + 2000)))
        crowd.flush()
    expected = sum(len(f"MSG a {sid} 0\r\n\r\n") for sid in range(30_000))
    cursor = server.monitor("/latencyz?since=start")["cursor"]
    for _ in range(9):
        publisher.pub("a")
        left = expected
        while left > 0:
            left -= len(crowd.sock.recv(1 << 20).replace(b"PING\r\n", b""))
    messages = samples(server, publisher, 9)
    assert {it["recipients"] for it in messages} == {30_000}
    # Sending 500 KB takes a while too. The best case is the one that the machine disturbed least.
    assert max(share(it, "route") for it in messages) > 0.5
    routing, parsing = (statistics.median(it["stages_ns"][stage] for it in messages) for stage in ("route", "parse"))
    assert routing > 3 * parsing
    (shard,) = server.monitor(f"/latencyz?since={cursor}&slowest=50")["shards"]
    turns = [turn for it in shard["slowest_messages"] for turn in it["during"] if turn["work"]["messages"] == 1]
    assert any(turn["mostly"] == "receive" and turn["work"]["busiest_cid"] == cid(publisher) for turn in turns)
    logged = r"Shard 0 spent \d+ µs of CPU on one turn: mostly=\w+ .*subscription_changes=\d+ .*page_faults=\d+"
    eventually(lambda: re.search(logged, server.log))


def test_readers_have_intervals_of_their_own_and_all_formats_agree(timed):
    server = timed(shards=2)
    publisher, subscriber = server.client(), server.client()
    subscriber.sub("a")
    relayed = 0

    def relay(count):
        nonlocal relayed
        publisher.send("PUB a 0\r\n\r\n" * count)
        relayed += count
        samples(server, publisher, relayed)

    def since(cursor):
        report = server.monitor(f"/latencyz?since={cursor}&buckets=1")
        total = report["all"]["total_ns"]
        assert sum(count for _, count in total["buckets"]) == total["count"]
        assert total["sum"] == sum(stage["sum"] for stage in report["all"]["stages_ns"].values())
        return total["count"], report["cursor"]

    _, slow = since("start")
    relay(10)
    count, quick = since("start")
    relay(30)
    assert [count, since(quick)[0], since(slow)[0], since(quick)[0]] == [10, 30, 40, 30]
    counters = server.monitor("/latencyz")["all"]["counters"]
    assert (counters["samples"], counters["l1_hits"], counters["l1_misses"]) == (40, 38, 2)
    assert counters["parks"] >= counters["wakeups_received"] > 0

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{HOST}:{server.http_port}/metrics", timeout=TIMEOUT) as response:
        families = {it.name: it.samples for it in text_string_to_metric_families(response.read().decode())}
    counts = [it for it in families["corelay_shard_stage_seconds"] if it.name.endswith("_count")]
    assert sum(it.value for it in counts if it.labels["stage"] == "output") == 40

    stacks = {}
    for event in server.monitor("/latencyz/trace")["traceEvents"]:
        stack = stacks.setdefault(event["tid"], [])
        if event["ph"] == "B":
            stack.append(event)
        elif event["ph"] == "E":
            begin = stack.pop()
            assert begin["name"] == event["name"] and begin["ts"] <= event["ts"]
    assert len(stacks) > 2 and not any(stacks.values())

    assert "since=start" in refusal(server, "/latencyz?since=0123")
    assert "from 0 to 1" in refusal(server, "/latencyz/samples?shard=2")
    assert "'slowest'" in refusal(server, "/latencyz?slowest=-1")


def test_a_reload_changes_the_rate_for_open_connections(start):
    server = start("--shards", "1", config="corelay { latency_sampling: off }", monitor=True)
    client = server.client()
    client.sub("a")

    def reload(value, shown):
        (server.folder / "server.conf").write_text(f"corelay {{ latency_sampling: {value} }}")
        loaded = server.monitor("/varz")["config_load_time"]
        server.send_signal(signal.SIGHUP)
        eventually(lambda: server.monitor("/varz")["config_load_time"] != loaded)
        assert server.monitor("/latencyz")["sampling"] == shown

    def sampled(count):
        before = server.monitor("/latencyz")["all"]["counters"]["samples"]
        client.send("PUB a 0\r\n\r\n" * count)
        assert len(client.take()) == count
        return server.monitor("/latencyz")["all"]["counters"]["samples"] - before

    assert sampled(100) == server.monitor("/latencyz")["all"]["turn_ns"]["count"] == 0
    reload("auto", "auto")
    eventually(lambda: sampled(1) and "socket" in server.monitor("/latencyz/samples")["messages"][-1]["stages_ns"])
    reload(10, "10")
    assert 120 < sampled(2000) < 280
    reload(0, "off")
    assert sampled(100) == sampled(100) == 0


def test_a_client_that_hangs_up_is_noticed_on_a_socket_with_timestamps(timed):
    server = timed()
    client = server.client()
    client.sub("a")
    client.pub("a", "last")
    client.sock.shutdown(socket.SHUT_WR)
    assert client.next().data == b"last" and client.closed()


def test_reads_with_timestamps_keep_every_byte_up_to_the_end_of_input(timed):
    server = timed()
    publisher, subscriber = server.client(), server.client()
    subscriber.sub("a")
    # Frames around the room in a small buffer, then enough to move to large ones, back, and to large ones again.
    sizes = [*range(4028, 4038), *range(4076, 4086), 600_000, *[1] * 20, 70_000]
    payloads = [os.urandom(size).hex()[:size] for size in sizes]
    for payload in payloads[:-1]:
        publisher.pub("a", payload)
        assert subscriber.next().data == payload.encode()
    publisher.pub("a", payloads[-1])
    publisher.sock.shutdown(socket.SHUT_WR)
    assert subscriber.next().data == payloads[-1].encode() and publisher.closed()


def test_a_rate_that_is_none_is_refused(failed_start):
    status, lines = failed_start("--latency_sampling", "0.5")
    assert status != 0 and "auto, off, all, or N for one message in N" in lines[0]
