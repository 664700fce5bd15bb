"""What corelay promises of accounts' streams beyond what nats-server does."""

import json
import os
import signal
import subprocess
import time
import urllib.error

import pytest

from jetstream_helpers import MS, Stream, error, ok, pick, stream
from wire import eventually


def account(name, body="jetstream: enabled"):
    return f"{name} {{\nusers: [{{user: {name}, password: pw}}]\n{body}\n}}\n"


def config(*accounts, server="max_mem: 1000"):
    return f"jetstream {{ {server} }}\naccounts {{\n{''.join(accounts)}}}\n"


def login(server, name):
    return server.client(user=name, **{"pass": "pw"})


def created(server, user, name="S", **settings):
    handle = Stream(login(server, user), name)
    ok(handle.create(**{"subjects": ["s.>"]} | settings))
    return handle


def reload(server, text, outcome="Reloaded server configuration"):
    before = server.log.count(outcome)
    (server.folder / "server.conf").write_text(text)
    server.send_signal(signal.SIGHUP)
    eventually(lambda: server.log.count(outcome) > before)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_the_stream_of_a_missing_account_is_logged_and_nothing_in_it_expires(start):
    server = start(config=config(account("A")), jetstream=True)
    created(server, "A", max_age=1000 * MS).fill("s.a")
    server.stop()
    before = contents(server.folder / "store/jetstream/streams")
    (server.folder / "server.conf").write_text(config(account("B")))
    server.start()
    time.sleep(1.5)
    assert server.stop() == 0
    assert contents(server.folder / "store/jetstream/streams") == before != {}
    assert """Keeping stream 'A > S' in streams/00000001 until account "A" has JetStream""" in server.log


def test_store_check_names_each_streams_account(start):
    server = start(jetstream=True, config="")
    stream(server)
    (server.folder / "server.conf").write_text(config(account("A")))
    server.restart()
    created(server, "A").fill("s.a")
    server.stop()
    command = [os.environ["SERVER_BIN"], "store", "check", str(server.folder / "store")]
    assert sorted(subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()) == [
        "2 streams checked, no damage",
        "S in streams/00000001: ok, 0 messages, last sequence 0",
        "S of account A in streams/00000002: ok, 1 message, last sequence 1",
    ]


def test_memory_streams_and_idle_consumers_outlast_a_spell_without_jetstream(start):
    server = start(config=config(account("A")), jetstream=True)
    handle = created(server, "A", storage="memory")
    handle.fill("s.a")
    consumer = handle.consumer(inactive_threshold=700 * MS)
    reload(server, config(account("A", "")))
    time.sleep(1.2)
    reload(server, config(account("A")))
    assert consumer.one().data == b"1"


@pytest.mark.parametrize(
    ("settings", "limits", "reason"),
    [
        ("max_mem: 1000", "max_mem: 1001", "insufficient memory resources"),
        ("max_mem: 999", "max_mem: 1", "not supported"),
        ("max_mem: 1000, domain: hub", "max_mem: 1", "not supported"),
    ],
)
def test_a_refused_reload_changes_no_account(start, settings, limits, reason):
    server = start(config=config(account("A"), account("B", "")), jetstream=True)
    handle = created(server, "A")
    reload(server, config(account("A", ""), account("B", f"jetstream {{ {limits} }}"), server=settings), reason)
    handle.fill("s.a")
    assert error(login(server, "B").api("INFO")) == (503, 10039)


def test_a_stored_subject_cannot_choose_the_request_that_an_import_carries(start):
    endpoint = '"$JS.API.STREAM.INFO.S"'
    owner = account("A", f"jetstream: enabled, exports: [{{service: {endpoint}}}]")
    guest = account("B", f"jetstream: enabled, imports: [{{service: {{account: A, subject: {endpoint}}}, to: out}}]")
    server = start(config=config(owner, guest), jetstream=True)
    victim, subject = created(server, "A", allow_direct=True), "$JS.API.STREAM.DELETE.S"
    overheard = victim.client.sub("$JS.API.STREAM.*.S")
    victim.client.flush()
    carrier = created(server, "B", "CARRIER", subjects=[subject], no_ack=True)
    carrier.client.pub(subject)
    carrier.consumer(deliver_subject="out")
    assert victim.client.next(overheard).subject == "$JS.API.STREAM.INFO.S"
    victim.fill("s.a")


def test_health_fails_while_a_stream_cannot_be_opened(start):
    server = start(jetstream=True, monitor=True)
    stream(server)
    stream(server, "T")
    server.stop()
    (server.folder / "store/jetstream/streams/00000001/checkpoint").write_bytes(b"garbage")
    server.start()
    with pytest.raises(urllib.error.HTTPError) as refusal:
        server.monitor("/healthz")
    assert refusal.value.code == 503 and "streams/00000001" in json.load(refusal.value)["error"]
    assert pick(server.monitor("/healthz?account=$G&stream=T"), "status") == ("ok",)
