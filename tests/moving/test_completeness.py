"""What `corelay store import` carries besides a file stream's messages, and what it says where it cannot."""

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Iterator

import pytest

from jetstream_helpers import SECOND, Consumer, Stream, meta, ok, payload, seqs, stream
from wire import HOST, eventually

HOUR = 3600 * SECOND


@contextlib.contextmanager
def relay(port: int, before_request: Callable[[bytes], object]) -> Iterator[str]:
    """The URL of a relay to `port`, which calls `before_request` before it passes on what its one client sent."""

    def pump(near: socket.socket, far: socket.socket, hook: Callable[[bytes], object]) -> None:
        with contextlib.suppress(OSError):
            while chunk := near.recv(1 << 16):
                hook(chunk)
                far.sendall(chunk)

    def accept() -> None:
        with listener.accept()[0] as near, socket.create_connection((HOST, port)) as far:
            threading.Thread(target=pump, args=[far, near, len], daemon=True).start()
            pump(near, far, before_request)

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"nats://{HOST}:{listener.getsockname()[1]}"


@pytest.mark.parametrize("server", ["nats-server", "corelay"])
def test_acks_above_the_floor_and_delivery_counts_come_along(peer, start, run_import, serve, server):
    source = peer() if server == "nats-server" else start(jetstream=True)
    s = stream(source)
    s.fill(*["s.a"] * 6)
    # More than a snapshot sends without acks.
    for _ in range(5):
        ok(s.publish("s.large", os.urandom(500_000)))
    consumer = s.consumer(ack_wait=HOUR, filter_subject="s.a")
    held = consumer.take(5)
    consumer.ack(held[0], held[2], held[4])
    consumer.ack(held[3], body="-NAK")
    assert seqs(consumer.take(1)) == [4]
    counts = ("num_ack_pending", "num_redelivered", "num_pending")
    assert "; verified" in run_import(source)

    copy = Consumer(serve().client())
    assert copy.info(*counts) == consumer.info(*counts) == (2, 1, 1)
    copy.ack(held[1], held[3], body="-NAK")
    assert [(meta(it).stream_seq, meta(it).deliveries) for it in copy.available()] == [(2, 2), (4, 3), (6, 1)]


@pytest.mark.parametrize("max_deliver", [1, 2])
def test_another_consumers_acks_leave_the_messages_that_are_out_of_deliveries(peer, run_import, serve, max_deliver):
    source = peer()
    s = stream(source, retention="interest")
    worker = s.consumer(max_deliver=max_deliver)
    s.consumer("OTHER")
    s.fill("s.a", "s.a", "s.a")
    first, *rest = worker.take(3)
    worker.ack(first)
    worker.ack(*rest, body="-NAK")
    for _ in range(max_deliver - 1):
        worker.ack(*worker.take(2), body="-NAK")
    eventually(lambda: worker.available() == [] and worker.info("num_ack_pending") == 0)
    run_import(source)
    here = serve().client()
    other = Consumer(here, "S", "OTHER")
    other.ack(*other.take(3))
    assert Stream(here).stored() == [2, 3] and Consumer(here).available() == []


def test_without_a_snapshot_a_consumer_goes_back_to_its_floor_and_the_run_fails(peer, run_import, serve):
    user = '{user: u, password: p, permissions: {publish: {deny: "$JS.API.STREAM.SNAPSHOT.>"}}}'
    source = peer(config=f"authorization {{ users: [{user}] }}")
    s = Stream(source.client(**{"user": "u", "pass": "p"}))
    ok(s.create(subjects=["s"]))
    s.fill("s", "s", "s")
    consumer = s.consumer(ack_wait=HOUR)
    held = consumer.take(3)
    consumer.ack(held[0], held[2])
    said = run_import(source, "--user", "u", "--password", "p", status=1)
    assert "the acks of consumer C: NOT IMPORTED" in said and "1 consumer; INCOMPLETE" in said
    assert seqs(Consumer(serve().client()).available()) == [2, 3]


def test_what_was_in_memory_waits_on_the_disk_until_its_account_is_served(peer, run_import, serve, store):
    source = peer()
    scratch = stream(source, "SCRATCH", storage="memory")
    events = stream(source, "EVENTS", retention="interest")
    for handle in (scratch, events):
        consumer = handle.consumer(mem_storage=True, ack_wait=HOUR)
        for number in range(4):
            ok(handle.publish_id(f"{handle.name.lower()}.a", str(number)))
        consumer.ack(consumer.take(2)[1])
    ok(scratch.remove(4))
    assert "2 streams imported and verified" in run_import(source)
    assert "2 streams imported and verified" in run_import(source)
    serve("accounts { A: {jetstream: enabled, users: [{user: a, password: a}]} }").stop()

    broker = serve()
    here = broker.client()
    for handle, pending in ((scratch, [3]), (events, [3, 4])):
        copy = Stream(here, handle.name)
        assert copy.messages() == handle.messages()
        assert copy.state("bytes", "last_seq") == handle.state("bytes", "last_seq")
        assert Consumer(here, handle.name).info("num_ack_pending") == 1
        assert seqs(Consumer(here, handle.name).available()) == pending
    assert Stream(here, "SCRATCH").publish_id("scratch.a", "0")["duplicate"]
    assert payload(Stream(here, "SCRATCH").get(Stream(here, "SCRATCH").publish("scratch.a", "new")["seq"])) == b"new"
    eventually(lambda: len(list(store.glob("*/streams/*"))) == 1)
    broker.restart()
    assert ok(broker.client().api("STREAM.NAMES"))["streams"] == ["EVENTS"]
    events = Stream(broker.client(), "EVENTS")
    assert (events.stored(), events.consumer_names()) == ([1, 3, 4], [])


def test_no_consumer_is_skipped_when_earlier_ones_go_between_two_pages(peer, run_import, serve):
    source = peer()
    s = stream(source, storage="memory")
    passing = [s.ephemeral(name=f"A{number}", inactive_threshold=60 * SECOND) for number in range(60)]
    lasting = [s.consumer(f"D{number:03}").name for number in range(260)]

    def remove_some(request: bytes) -> None:
        if b"CONSUMER.LIST" in request and b'"offset":0' not in request:
            for _ in range(min(20, len(passing))):
                ok(passing.pop().api("DELETE"))

    with relay(source.port, remove_some) as url:
        assert "; verified" in run_import(source, url=url)
    assert [name for name in Stream(serve().client()).consumer_names() if name.startswith("D")] == lasting


def test_a_source_that_never_stands_still_resumes_after_the_last_job_that_was_copied(peer, run_import, serve):
    source = peer()
    log = stream(source, "LOG")
    jobs = stream(source, "JOBS", retention="workqueue", sources=[{"name": "LOG"}])
    worker = jobs.consumer()
    log.fill(*["log.job"] * 5)
    worker.ack(*worker.take(5))

    def add_a_job(request: bytes) -> None:
        if b"STREAM.INFO.JOBS" in request:
            seq = log.publish("log.job")["seq"]
            eventually(lambda: jobs.state("last_seq") == seq)

    with relay(source.port, add_a_job) as url:
        assert "still changing" in run_import(source, url=url)
    last = log.state("last_seq")
    copy = Stream(serve().client(), "JOBS")
    ok(copy.publish("log.fresh"))
    eventually(lambda: copy.messages()[-1]["subject"] == "log.fresh", 15)
    assert copy.stored() == list(range(6, last + 2))


def test_a_subject_that_is_not_utf8_is_named(peer, run_import):
    source = peer()
    s = stream(source)
    stream(source, "T").fill("t.\ufffd")
    s.client.send(b"PUB s.\xff 1\r\nx\r\n")
    eventually(lambda: s.state("messages") == 1)
    said = run_import(source, status=1)
    assert (
        "subjects that are not UTF-8: NOT IMPORTED" in said and "1 stream imported and verified, 1 INCOMPLETE" in said
    )


@pytest.mark.parametrize("account", ["$G", "OTHER"])
def test_an_interest_stream_that_another_sources_still_empties(peer, run_import, serve, account):
    source = peer()
    origin = stream(source, "ORIGIN", retention="interest")
    gathered = stream(source, "GATHERED", sources=[{"name": "ORIGIN"}])
    eventually(origin.consumer_names, 15)
    origin.fill("origin.a", "origin.a")
    eventually(lambda: gathered.stored() == [1, 2] and origin.stored() == [], 15)
    run_import(source, "--account", account)
    config = "accounts { OTHER: {jetstream: enabled, users: [{user: u, password: p}]} }\nno_auth_user: u"
    here = serve(config if account == "OTHER" else None).client()
    Stream(here, "ORIGIN").fill("origin.a")
    eventually(lambda: Stream(here, "GATHERED").stored() == [1, 2, 3] and Stream(here, "ORIGIN").stored() == [], 15)
    assert len(Stream(here, "ORIGIN").consumer_names()) == 1
