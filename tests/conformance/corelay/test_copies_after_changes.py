"""Mirrors and sources copy nothing twice, and skip nothing in silence, whatever is done to them or to their origins."""

import shutil
import signal
import time

import pytest

from access_helpers import accounts, imported, imports
from fault_helpers import broker, shim
from jetstream_helpers import Stream, nanos, ok, payload, restart, restore, snapshot, stored_headers, stream
from wire import eventually

DIVERGED = 10029


def held(handle: Stream) -> str:
    return " ".join(payload(message).decode() for message in handle.messages())


def put(handle: Stream, texts: str) -> None:
    """Each word goes to the subject of its first letter."""
    for text in texts.split():
        ok(handle.publish(f"s.{text[0]}", text))


def comes_to(handle: Stream, texts: str) -> None:
    eventually(lambda: held(handle).endswith(texts.split()[-1]), 15)
    assert held(handle) == texts


def replace(handle: Stream, backup: tuple[dict, list[bytes]]) -> None:
    ok(handle.api("DELETE"))
    ok(restore(handle, *backup))


def mirror_error(handle: Stream) -> int | None:
    return handle.info()["mirror"].get("error", {}).get("err_code")


def of(subject: str) -> list[dict]:
    return [{"name": "S", "filter_subject": subject}]


@pytest.mark.parametrize("retention", ["limits", "workqueue"])
def test_a_changed_source_copies_just_what_the_stream_lacks(js, retention):
    s = stream(js, retention=retention)
    put(s, "b1 a2 c3")
    t = s.sibling("T", sources=of("s.a"))
    comes_to(t, "a2")
    renamings = [{"src": "s.a", "dest": "x"}, {"src": "s.b", "dest": "y"}]
    ok(t.update(sources=[{"name": "S", "subject_transforms": renamings}]))
    put(s, "a4")
    comes_to(t, "a2 b1 a4")
    ok(t.purge())
    ok(t.update(sources=[]))
    restart(js, signal.SIGKILL, s, t)
    ok(t.update(sources=of("s.>")))
    put(s, "b5")
    comes_to(t, "c3 b5")
    ok(t.update(sources=of("s.a")))
    put(s, "a6")
    comes_to(t, "c3 b5 a6")


def test_sources_that_are_listed_together_each_copy_what_they_match(js):
    s = stream(js)
    put(s, "a1")
    t = s.sibling("T", sources=of("s.a"))
    comes_to(t, "a1")
    ok(t.update(sources=[*of("s.a"), {"name": "S", "subject_transforms": [{"src": "s.a", "dest": "x"}]}]))
    eventually(lambda: [it["subject"] for it in t.messages()] == ["s.a", "x"])


def test_a_source_that_moves_to_a_consumer_of_the_users_own_copies_nothing_again(js):
    s = stream(js)
    put(s, "a1 b2")
    s.consumer("OWN", ack_policy="flow_control", deliver_subject="to.own", filter_subject="s.b")
    t = s.sibling("T", sources=of("s.a"))
    comes_to(t, "a1")
    ok(t.update(sources=[{"name": "S", "consumer": {"name": "OWN", "deliver_subject": "to.own"}}]))
    comes_to(t, "a1 b2")
    put(s, "a3 b4")
    comes_to(t, "a1 b2 b4")
    ok(t.update(sources=[{"name": "S"}]))
    put(s, "c5")
    comes_to(t, "a1 b2 b4 a3 c5")


@pytest.mark.parametrize("retention", ["limits", "workqueue"])
def test_a_source_copies_the_sequences_that_an_older_backup_issues_again(js, retention):
    s = stream(js, retention=retention)
    put(s, "a1 a2")
    backup = snapshot(s)
    t = s.sibling("T", sources=[{"name": "S"}])
    put(s, "a3 a4")
    comes_to(t, "a1 a2 a3 a4")
    replace(s, backup)
    put(s, "b3")
    comes_to(t, "a1 a2 a3 a4 b3")
    restart(js, signal.SIGKILL, s, t)
    ok(t.update(sources=[]))
    replace(s, backup)
    put(s, "c3 c4 c5")
    ok(t.update(sources=of("s.*")))
    comes_to(t, "a1 a2 a3 a4 b3 c3 c4 c5")


def test_a_source_copies_an_older_stream_that_is_restored_under_its_origins_name(js):
    s = stream(js)
    put(s, "a1")
    backup = snapshot(s)
    ok(s.api("DELETE"))
    put(stream(js), "b1 b2")
    t = s.sibling("T", sources=[{"name": "S"}])
    comes_to(t, "b1 b2")
    replace(s, backup)
    comes_to(t, "b1 b2 a1")


def test_a_copy_that_is_restored_with_an_older_backup_of_its_origin_misses_nothing(js):
    s = stream(js)
    put(s, "a1")
    of_origin = snapshot(s)
    put(s, "a2")
    t = s.sibling("T", sources=[{"name": "S"}])
    comes_to(t, "a1 a2")
    of_copy = snapshot(t)
    ok(t.api("DELETE"))
    replace(s, of_origin)
    put(s, "b2 b3")
    ok(restore(t, *of_copy))
    comes_to(t, "a1 a2 b2 b3")


def test_an_origin_whose_files_go_back_in_time_is_noticed(js, tmp_path):
    s = stream(js)
    put(s, "a1")
    (folder,) = js.folder.glob("store/jetstream/streams/*")
    shutil.copytree(folder, tmp_path / "older")
    t, m = s.sibling("T", sources=[{"name": "S"}]), s.sibling("M", mirror={"name": "S"})
    put(s, "a2")
    comes_to(t, "a1 a2")
    comes_to(m, "a1 a2")
    js.stop()
    shutil.rmtree(folder)
    shutil.copytree(tmp_path / "older", folder)
    js.start()
    s.client = t.client = m.client = js.client()
    put(s, "b2 b3")
    comes_to(t, "a1 a2 b2 b3")
    eventually(lambda: mirror_error(m) == DIVERGED)
    assert held(m) == "a1 a2"


def test_a_mirror_goes_on_after_a_restore_unless_sequences_are_issued_again(js):
    s = stream(js)
    put(s, "a1")
    older = snapshot(s)
    put(s, "a2")
    m = s.sibling("M", mirror={"name": "S"})
    comes_to(m, "a1 a2")
    replace(s, snapshot(s))
    put(s, "a3")
    comes_to(m, "a1 a2 a3")
    assert mirror_error(m) is None

    replace(s, older)
    put(s, "b2 b3 b4")
    # The message with the mirror's last sequence cannot show the difference.
    ok(s.remove(3))
    restart(js, signal.SIGKILL, s, m)
    eventually(lambda: mirror_error(m) == DIVERGED)
    assert held(m) == "a1 a2 a3"
    ok(m.update(mirror=None, mirror_direct=False, sources=[{"name": "S"}]))
    comes_to(m, "a1 a2 a3 b2 b4")


@pytest.mark.parametrize("config", [{"retention": "interest"}, {"max_msgs_per_subject": 1}], ids=["interest", "limits"])
def test_a_mirror_stays_stopped_when_a_new_origin_has_passed_it_and_removed_the_evidence(js, config):
    s = stream(js, **config)
    m = s.sibling("M", mirror={"name": "S"})
    eventually(lambda: m.info()["mirror"]["active"] >= 0)
    put(s, "a1 b2")
    comes_to(m, "a1 b2")
    ok(s.api("DELETE"))
    ok(s.create(subjects=["s.>"], **config))
    put(s, "c1 c2 c3")
    restart(js, signal.SIGKILL, s, m)
    eventually(lambda: mirror_error(m) == DIVERGED)
    assert held(m) == "a1 b2"


def test_a_mirror_follows_a_new_origin_that_starts_after_it(js):
    s = stream(js)
    put(s, "a1 a2")
    m, late = s.sibling("M", mirror={"name": "S"}), s.sibling("LATE", mirror={"name": "S", "opt_start_seq": 4})
    comes_to(m, "a1 a2")
    restart(js, signal.SIGKILL, s, m, late)
    ok(s.api("DELETE"))
    ok(s.create(subjects=["s.>"], first_seq=3))
    put(s, "b3 b4")
    comes_to(m, "a1 a2 b3 b4")
    comes_to(late, "b4")


def test_a_step_of_the_clock_misleads_no_copy(tmp_path):
    with broker(tmp_path, wrapper=shim(tmp_path)) as server:
        s = stream(server)
        t, m = s.sibling("T", sources=[{"name": "S"}]), s.sibling("M", mirror={"name": "S"})

        def is_ahead() -> bool:
            return nanos(s.info()["ts"]) > time.time_ns() + 3600 * 10**9

        put(s, "a1")
        (tmp_path / "jump").touch()
        eventually(is_ahead, 15)
        put(s, "a2")
        (tmp_path / "jump").unlink()
        eventually(lambda: not is_ahead(), 15)
        put(s, "a3")
        comes_to(t, "a1 a2 a3")
        comes_to(m, "a1 a2 a3")
        ok(s.remove(3))
        restart(server, signal.SIGINT, s, t, m)
        put(s, "a4")
        comes_to(t, "a1 a2 a3 a4")
        comes_to(m, "a1 a2 a3 a4")
        ok(s.api("DELETE"))
        put(stream(server), "b1")
        comes_to(t, "a1 a2 a3 a4 b1")


def test_copies_in_another_account_notice_a_restored_origin(start):
    exports = 'exports: [{service: "$JS.API.CONSUMER.>"}, {stream: "to.b.>"}]'
    wanted = imports(
        imported("service", "A", "$JS.API.CONSUMER.>", 'to: "JS.A.API.CONSUMER.>"'), imported("stream", "A", "to.b.>")
    )
    on = "jetstream: enabled\n"
    server = start(config=accounts(A=on + exports, B=on + wanted), jetstream=True)
    a, b = (Stream(server.client(user=name, **{"pass": "pw"})) for name in "ab")
    ok(a.create(subjects=["s.>"]))
    put(a, "a1")
    backup = snapshot(a)
    put(a, "a2")
    origin = {"name": "S", "external": {"api": "JS.A.API", "deliver": "to.b"}}
    t, m = b.sibling("T", sources=[origin]), b.sibling("M", mirror=origin)
    comes_to(t, "a1 a2")
    comes_to(m, "a1 a2")
    replace(a, backup)
    put(a, "b2")
    comes_to(t, "a1 a2 b2")
    eventually(lambda: mirror_error(m) == DIVERGED)


@pytest.mark.parametrize("order", [1, -1], ids=["origin first", "copy first"])
@pytest.mark.parametrize("user", "ab", ids=["same account", "other account"])
def test_a_restored_interest_stream_keeps_one_consumer_for_each_restored_copy(start, order, user):
    server = start(config=accounts(A="jetstream: enabled", B="jetstream: enabled"), jetstream=True)
    s = Stream(server.client(user="a", **{"pass": "pw"}))
    ok(s.create(subjects=["s.>"], retention="interest"))
    handles = [s, s.sibling("T", sources=of("s.a") + of("s.b")), s.sibling("M", mirror={"name": "S"})]
    eventually(lambda: len(s.consumer_names()) == 3)
    put(s, "a1")
    eventually(lambda: s.state("messages") == 0)
    backups = [(handle.name, snapshot(handle)) for handle in handles]
    for handle in handles:
        ok(handle.api("DELETE"))
    client = server.client(user=user, **{"pass": "pw"})
    for name, backup in backups[::order]:
        ok(restore(Stream(client, name), *backup))
    s, t, m = (Stream(client, name) for name in "STM")
    put(s, "b2")
    comes_to(t, "a1 b2")
    comes_to(m, "a1 b2")
    eventually(lambda: (s.state("messages"), len(s.consumer_names())) == (0, 3), 15)


def test_what_a_broker_adds_makes_no_message_too_large_along_a_chain(js):
    s = stream(js, max_msg_size=100)
    s.sibling("FIRST", sources=[{"name": "S"}], max_msg_size=100)
    s.sibling("MIRROR", mirror={"name": "FIRST"}, max_msg_size=100)
    last = s.sibling("LAST", sources=[{"name": "MIRROR"}], max_msg_size=100)
    ok(s.publish("s.a", "x" * 100))
    ok(s.publish("s.a", "x" * (100 - len("NATS/1.0\r\nA: b\r\n\r\n")), {"A": "b"}))
    eventually(lambda: last.state("messages") == 2)


def test_a_message_at_the_servers_own_limits_is_copied(js):
    s = stream(js)
    s.sibling("FIRST", sources=[{"name": "S"}])
    last = s.sibling("LAST", sources=[{"name": "FIRST"}])
    filler = "x" * (65_535 - len("NATS/1.0\r\nA: \r\n\r\n"))
    ok(s.publish("s.payload", bytes(1 << 20)))
    ok(s.publish("s.headers", "", {"A": filler}))
    eventually(lambda: last.state("messages") == 2)
    assert (len(payload(last.get(1))), stored_headers(last.get(2))) == (1 << 20, {"A": filler})


def test_full_sources_hold_a_bounded_part_of_what_waits_and_ask_again_for_the_rest(js):
    s = stream(js, storage="memory")
    for number in range(40):
        ok(s.publish(f"s.{number}", bytes(1_000_000)))
    sources = [source for number in range(40) for source in of(f"s.{number}")]
    t = s.sibling("T", sources=sources, storage="memory", max_msgs=1, discard="new")
    eventually(lambda: sum(it["lag"] for it in t.info()["sources"]) == 39)
    ok(t.update(max_msgs=-1))
    eventually(lambda: t.state("messages", "num_subjects") == (40, 40))
