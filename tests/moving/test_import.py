"""`corelay store import`, from a real nats-server."""

import json
import os
import random
import select
import signal
import socket
import struct
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from jetstream_helpers import (
    SECOND,
    Consumer,
    Stream,
    bucket,
    error,
    from_now,
    ok,
    pick,
    restore,
    seqs,
    snapshot,
    stream,
)
from wire import eventually

HOUR = 3600 * SECOND
ACCOUNTS = """accounts {
  A: {jetstream: enabled, users: [{user: a, password: secret-a}]}
  B: {jetstream: enabled, users: [{user: b, password: secret-b}]}
}"""


def login(server, user):
    return server.client(**{"user": user, "pass": f"secret-{user}"})


def settings(config):
    return {key: value for key, value in config.items() if key != "metadata"}


def everything(client):
    """Each stream's settings, state and messages, and its consumers' settings and ack floors."""
    found = {}
    for name in ok(client.api("STREAM.NAMES"))["streams"] or []:
        handle = Stream(client, name)
        info = handle.info()
        consumers = {
            it["name"]: (
                it["created"],
                settings({"name": it["name"]} | it["config"]),
                pick(it["ack_floor"], "consumer_seq", "stream_seq"),
            )
            for it in ok(client.api(f"CONSUMER.LIST.{name}"))["consumers"]
        }
        state = pick(info["state"], "messages", "bytes", "first_seq", "last_seq", "num_subjects", "num_deleted")
        found[name] = (info["created"], settings(info["config"]), state, handle.messages(), consumers)
    return found


def test_two_accounts_move_in_and_a_second_run_catches_up(peer, run_import, serve):
    source = peer(config=ACCOUNTS)
    a, b = login(source, "a"), login(source, "b")
    orders = Stream(a, "ORDERS")
    ok(orders.create(subjects=["orders.*"]))
    for number in range(1, 21):
        ok(orders.publish(f"orders.{number % 3}", os.urandom(number), {"Nats-Msg-Id": str(number)}))
    for seq in (1, 7, 8, 20):
        ok(orders.remove(seq))
    half, done = orders.consumer("HALF", ack_wait=HOUR), orders.consumer("DONE", filter_subject="orders.1")
    late = orders.consumer("LATE", deliver_policy="by_start_sequence", opt_start_seq=10, ack_wait=HOUR)
    orders.consumer("GONE")
    orders.ephemeral(inactive_threshold=HOUR)
    held = half.take(6)
    half.ack(held[0], held[1], held[4])
    done.ack(*done.take(2))
    late.take(2)
    jobs = orders.sibling("JOBS", subjects=["jobs"], retention="workqueue")
    jobs.fill(*["jobs"] * 6)
    worker = jobs.consumer("W", ack_wait=HOUR)
    work = worker.take(4)
    worker.ack(work[0], work[2])
    doomed, reborn = orders.sibling("DOOMED"), orders.sibling("REBORN")
    reborn.fill("REBORN", "REBORN")
    scratch = orders.sibling("SCRATCH", storage="memory")
    kv = Stream(b, "KV_B")
    ok(kv.create(subjects=["$KV.B.>"], max_msgs_per_subject=2, allow_rollup_hdrs=True, allow_direct=True))
    kv.fill(*[f"$KV.B.{key}" for key in "xyxxzy"])
    namesake = kv.sibling("ORDERS", subjects=["orders.*"])
    namesake.fill("orders.b")

    def import_both(*flags):
        before = everything(a), everything(b), half.info("delivered")
        said = run_import(source, "--user", "a", "--password", "secret-a", *flags)
        said += run_import(source, "--user", "b", "--password", "secret-b", "--account", "B", *flags)
        assert (everything(a), everything(b), half.info("delivered")) == before and "secret" not in said
        return said

    said = import_both()
    assert "ORDERS: 16 messages (16 added, 0 removed), last sequence 20, 5 consumers; verified" in said
    assert "SCRATCH: 0 messages" in said

    orders.fill("orders.0", "orders.1", "orders.2")
    ok(orders.remove(12)), ok(orders.remove(23)), ok(orders.purge(seq=3))
    ok(orders.update(description="changed", max_msgs=1000))
    half.ack(held[2])
    ok(done.update(max_deliver=5))
    ok(Consumer(a, "ORDERS", "GONE").api("DELETE"))
    orders.consumer("NEW", deliver_policy="new")
    worker.ack(work[1])
    jobs.fill("jobs")
    for gone in (doomed, reborn, scratch):
        ok(gone.api("DELETE"))
    orders.sibling("REBORN").fill("REBORN")
    kv.fill("$KV.B.y", "$KV.B.y")
    ok(kv.publish("$KV.B.z", "", {"KV-Operation": "PURGE", "Nats-Rollup": "sub"}))
    ok(namesake.purge(seq=1000))
    said = import_both("--overwrite")
    assert "ORDERS: 16 messages (2 added, 2 removed), last sequence 23, 5 consumers; verified" in said
    assert "DOOMED: removed" in said and "the source has recreated it" in said

    broker = serve(ACCOUNTS)
    here = login(broker, "a")
    assert everything(here) == everything(a) and everything(login(broker, "b")) == everything(b)
    for consumer, unacked in ((Consumer(here, "ORDERS", "HALF"), held[3::2]), (Consumer(here, "JOBS", "W"), work[3:])):
        consumer.ack(*unacked, body="-NAK")
    assert seqs(Consumer(here, "ORDERS", "HALF").take(3)) == [5, 9, 10]
    assert seqs(Consumer(here, "ORDERS", "DONE").take(1)) == [13]
    assert seqs(Consumer(here, "ORDERS", "LATE").take(1)) == [13]
    assert seqs(Consumer(here, "JOBS", "W").take(4)) == [4, 5, 6, 7]
    assert pick(Stream(here, "ORDERS").publish_id("orders.0", "19"), "seq", "duplicate") == (19, True)
    assert Stream(here, "ORDERS").publish("orders.0")["seq"] == 24
    assert seqs(Consumer(here, "ORDERS", "NEW").take(1)) == [24]


def test_it_destroys_nothing_that_it_did_not_import(peer, run_import, serve, store, failed_start):
    source, other = peer(), peer()
    theirs = {name: stream(source, name) for name in ("MINE", "USED", "WATCHED", "THINNED", "CLASH", "ELSEWHERE")}
    for name, handle in theirs.items():
        handle.fill(*[f"{name.lower()}.a"] * 3)
    stream(other, "ELSEWHERE").fill("elsewhere.b")
    stream(other, "ONLY_THERE")
    run_import(other)
    run_import(source, *[f"--stream={name}" for name in ("USED", "WATCHED", "THINNED")])
    broker = serve()
    mine = stream(broker, "MINE", subjects=["mine.>", "clash.a"])
    mine.fill("mine.here", "used.here")
    stream(broker, "LOCAL")
    Stream(mine.client, "WATCHED").consumer("OWN")
    assert "in use" in run_import(source, status=2)
    before = everything(mine.client)
    ok(Stream(mine.client, "THINNED").remove(2))
    broker.stop()

    ok(theirs["WATCHED"].api("DELETE"))
    ok(theirs["THINNED"].remove(3))
    said = run_import(source, status=1)
    for refusal in (
        "MINE: NOT IMPORTED: a stream of this name was made on corelay",
        "USED: NOT IMPORTED: it has stored messages on corelay since",
        "WATCHED: NOT IMPORTED: the copy no longer matches the source, but has the consumer OWN",
        "CLASH: NOT IMPORTED: its subjects overlap with those of MINE",
        f"ELSEWHERE: NOT IMPORTED: a stream of this name was imported from 127.0.0.1:{other.port}",
    ):
        assert refusal in said
    assert "the source has no such stream" in run_import(source, "--stream=LOCAL", status=1)
    broker.start()
    before["THINNED"] = everything(source.client())["THINNED"]
    assert everything(broker.client()) == before

    for directory in (source.folder / "store", source.folder / "store/jetstream"):
        paths = set(source.folder.rglob("*"))
        command = [os.environ["SERVER_BIN"], "store", "import", "--from", f"127.0.0.1:{source.port}"]
        result = subprocess.run([*command, "--store-dir", directory], capture_output=True, text=True, check=False)
        assert result.returncode == 2 and "nats-server's data" in result.stderr
        assert set(source.folder.rglob("*")) == paths
    assert "corelay store import --from" in failed_start(source.folder / "store")


def archive(seqs, consumer=None, last_seq=None):
    """A backup with a message at each of these sequences and perhaps the consumer C, in one uncompressed frame."""

    def number(value):
        return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + number(value >> 7)

    def entry(name, time, seq, body):
        return b"".join(map(number, (len(name), 2 * time, seq, 0, len(body)))) + name + body

    state = {"first_seq": seqs[0], "last_seq": last_seq or seqs[-1], "consumer_count": int(bool(consumer))}
    head = entry(b"state.json", 0, 0, json.dumps(state).encode())
    if consumer:
        head += entry(b"consumers/C", 0, 0, json.dumps(consumer).encode())
    messages = b"".join(entry(b"SPARSE", 1_700_000_000 * SECOND + seq, seq, b"x") for seq in seqs)
    data, crc = b"NATSARC1" + head + messages + bytes(5), 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    crc ^= 0xFFFFFFFF
    masked = ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
    return b"\xff\x06\x00\x00S2sTwO" + struct.pack("<II", 1 | (len(data) + 4) << 8, masked) + data


def test_removals_are_found_among_more_gaps_than_the_source_could_list(peer, run_import, serve):
    source, kept = peer(), sorted(random.Random(1).sample(range(1, 700_000), 200))
    sparse = Stream(source.client(), "SPARSE")
    ok(restore(sparse, {"config": {"name": "SPARSE", "storage": "file"}, "state": {}}, [archive(kept)]))
    assert "200 messages (200 added, 0 removed)" in run_import(source)
    for index in (199, 120, 119, 3):
        ok(sparse.remove(kept.pop(index)))
    assert "196 messages (0 added, 4 removed)" in run_import(source)
    assert Stream(serve().client(), "SPARSE").stored() == kept


def test_a_source_that_keeps_changing_is_caught_up_with_once_it_stops(peer, run_import, serve):
    source, is_over = peer(), threading.Event()
    s = stream(source, max_msgs_per_subject=2)

    def publish():
        rng = random.Random(1)
        while not is_over.is_set():
            ok(s.publish(f"s.{rng.randrange(150)}"))

    s.fill(*[f"s.{number}" for number in range(300)])
    with ThreadPoolExecutor() as pool:
        publishing = pool.submit(publish)
        try:
            run_import(source)
        finally:
            is_over.set()
        publishing.result()
    said = run_import(source)
    assert "1 stream imported and verified" in said and "afresh" not in said
    assert everything(serve().client()) == everything(s.client)


def test_a_killed_import_resumes_with_large_messages(peer, import_command, run_import, serve, store):
    source = peer()
    s = stream(source)
    for number in range(14):
        ok(s.publish("s.large", random.Random(number).randbytes(900_000)))
    s.sibling("T", first_seq=1 << 40).fill("T", "T")
    importing = subprocess.Popen(import_command(source), stdout=subprocess.DEVNULL)
    eventually(lambda: any(b"s.large" in path.read_bytes() for path in store.glob("*/streams/*1/*3.log")), 30)
    importing.send_signal(signal.SIGKILL)
    importing.wait()
    said = run_import(source)
    assert "S: 14 messages" in said and "(14 added" not in said and "2 streams imported and verified" in said
    assert everything(serve().client()) == everything(s.client)


def test_sealed_streams_buckets_lifetimes_schedules_mirrors_and_sources_carry_on(peer, run_import, serve):
    source = peer()
    kv = bucket(source, allow_msg_ttl=True, subject_delete_marker_ttl=HOUR, history=1)
    kv.fill("$KV.B.k", "$KV.B.k")
    sealed = stream(source, "SEALED", compression="s2")
    sealed.fill("sealed.a")
    ok(sealed.update(sealed=True))
    origin = stream(source, "ORIGIN")
    mirror = stream(source, "MIRROR", mirror={"name": "ORIGIN"})
    sources = [{"name": "ORIGIN", "filter_subject": f"origin.{token}"} for token in "ab"]
    gathered = stream(source, "GATHERED", sources=sources)
    origin.fill("origin.a", "origin.b", "origin.a")
    eventually(lambda: mirror.stored() == gathered.stored() == [1, 2, 3])
    ok(gathered.purge())
    timed = stream(source, "TIMED", allow_msg_ttl=True, allow_msg_schedules=True)
    ok(timed.publish("timed.short", "", {"Nats-TTL": "2s"}))
    schedule = {"Nats-Schedule": f"@at {from_now(2)}", "Nats-Schedule-Target": "timed.fired"}
    ok(timed.publish("timed.plan", "", schedule))
    expected = everything(kv.client)
    run_import(source)

    here = serve().client()
    found = everything(here)
    assert [found[name] == expected[name] for name in expected if name != "TIMED"] == [True] * 5
    assert error(Stream(here, "SEALED").publish("sealed.a")) == (400, 10109)
    Stream(here, "ORIGIN").fill("origin.b")
    eventually(lambda: Stream(here, "MIRROR").stored() == [1, 2, 3, 4] and Stream(here, "GATHERED").stored())
    assert [(it["seq"], it["subject"]) for it in Stream(here, "GATHERED").messages()] == [(4, "origin.b")]
    eventually(lambda: [it["subject"] for it in Stream(here, "TIMED").messages()] == ["timed.fired"])


@pytest.mark.parametrize("gap", [1, 600_000])
def test_a_subjects_oldest_message_stays_if_the_source_removed_a_later_one(peer, run_import, serve, gap):
    source = peer()
    s = Stream(source.client(), "SPARSE")
    config = {"name": "SPARSE", "storage": "file", "max_msgs_per_subject": 2}
    ok(restore(s, {"config": config, "state": {}}, [archive([1, 1 + gap])]))
    run_import(source)
    ok(s.remove(1 + gap))
    s.fill("SPARSE")
    assert "2 messages (1 added, 1 removed)" in run_import(source)
    assert Stream(serve().client(), "SPARSE").stored() == [1, 2 + gap]


def test_a_bucket_with_many_gaps_keeps_each_keys_last_value(peer, run_import, serve):
    source = peer()
    s = Stream(source.client(), "SPARSE")
    config = {"name": "SPARSE", "storage": "file", "subjects": ["SPARSE", "other"], "max_msgs_per_subject": 1}
    ok(restore(s, {"config": config, "state": {}}, [archive([1], last_seq=600_000)]))
    s.fill("other")
    run_import(source)
    s.fill("other")
    assert "2 messages (1 added, 1 removed)" in run_import(source)
    assert Stream(serve().client(), "SPARSE").stored() == [1, 600_002]


def test_consumers_that_the_source_had_restored_skip_nothing(peer, run_import, serve):
    source = peer()
    s = stream(source)
    consumers = [s.consumer(policy, deliver_policy=policy, ack_wait=HOUR) for policy in ("new", "last")]
    s.fill("s.a", "s.a", "s.a")
    for consumer in consumers:
        consumer.take(2)
    backup = snapshot(s)
    ok(s.api("DELETE"))
    ok(restore(s, *backup))
    run_import(source)
    here = serve().client()
    counts = [Consumer(here, "S", policy).info("num_ack_pending", "num_pending") for policy in ("new", "last")]
    assert counts == [(2, 1), (2, 1)]


def test_it_logs_in_by_url_and_outlasts_dropped_connections(peer, run_import, serve):
    source, drops = peer(config=ACCOUNTS), []
    s = Stream(login(source, "a"))
    ok(s.create(subjects=["s"]))
    for number in range(100):
        ok(s.publish("s", random.Random(number).randbytes(3000)))

    def relay(near, far):
        """Returns whether it cut the connection, which it does in the middle of some answer."""
        passed = 0
        while passed < 150_000:
            ready = select.select([near, far], [], [])[0][0]
            if not (data := ready.recv(1000)):
                return False
            (far if ready is near else near).sendall(data)
            passed += len(data)
        return True

    def accept(listener):
        while not drops or drops[-1]:
            with listener.accept()[0] as near, socket.create_connection(("127.0.0.1", source.port)) as far:
                drops.append(relay(near, far))

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, args=[listener], daemon=True).start()
        said = run_import(source, url=f"nats://a:secret-a@127.0.0.1:{listener.getsockname()[1]}")
    assert "100 messages (100 added" in said and "secret" not in said and drops.count(True) >= 2
    assert everything(login(serve(ACCOUNTS), "a")) == everything(s.client)


def test_no_progress_in_an_archive_harms_the_broker(serve):
    broker, most = serve(), 2**64 - 1
    pending = {seq: {"Sequence": most, "Timestamp": 2**63 - 1} for seq in (0, 2, 2**40, most)}
    states = [
        {"delivered": {"stream_seq": most}, "ack_floor": {"stream_seq": most, "consumer_seq": most}},
        {"delivered": {"stream_seq": most}, "pending": pending, "redelivered": {2: most, 3: most}},
        {"delivered": {"stream_seq": 3}, "pending": {0: pending[0], 2: pending[2]}, "redelivered": {most: most}},
        {"delivered": {"stream_seq": 1}, "ack_floor": {"stream_seq": 3}},
    ]
    for index, state in enumerate(states):
        s = Stream(broker.client(), f"S{index}")
        consumer = {"config": {"durable_name": "C", "ack_policy": "explicit", "max_deliver": 5}, "state": state}
        config = {"name": s.name, "storage": "file", "retention": "workqueue"}
        if "error" not in restore(s, {"config": config, "state": {}}, [archive([1, 2, 3], consumer)]):
            s.fill(s.name)
            delivered = Consumer(s.client, s.name).available()
    assert seqs(delivered) == [2, 3, 4]
    before = everything(broker.client())
    broker.stop()
    broker.start()
    assert everything(broker.client()) == before
