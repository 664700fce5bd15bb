"""Faults seen in the field: an operator's ordinary step is refused, or a limit stops more than it should."""

import random
import resource
import signal
import socket
import time

from jetstream_helpers import Stream, ok, stream
from wire import HOST, eventually

NOISE = random.Random(0).randbytes(100_000)


def tenant(jetstream="jetstream: enabled"):
    return f"""accounts {{
        SYS {{ users: [{{user: admin, password: pw}}] }}
        APP {{ users: [{{user: app, password: pw}}], {jetstream} }}
    }}
    system_account: SYS"""


def login(server, user):
    return server.client(user=user, **{"pass": "pw"})


def test_a_cluster_block_without_routes_runs_as_one_server(start):
    """The config in the usual container image has such a block, and people copy it for single servers."""
    block = f'listen: "{HOST}:{free_port()}", authorization {{ user: peer, password: pw, timeout: 2 }}, routes = []'
    client = start(config=f"cluster {{ {block} }}").client()
    sid = client.sub("a")
    client.pub("a", "hello")
    assert client.next(sid).data == b"hello"


def test_a_reload_switches_jetstream_on(start, tmp_path):
    """Adding the block to a running broker's file needs no restart."""
    server = start(config="max_payload: 1MB")
    client = server.client()
    (server.folder / "server.conf").write_text(f'jetstream {{ store_dir: "{tmp_path}/store" }}')
    server.send_signal(signal.SIGHUP)
    eventually(lambda: "eload" in server.log and client.request("$JS.API.INFO").status is None)
    stream(server).fill("s.a")


def test_the_system_account_can_purge_another_accounts_streams(start):
    """An operator clears a tenant's data without that tenant's credentials."""
    server = start(config=tenant(), jetstream=True)
    s = Stream(login(server, "app"))
    ok(s.create(subjects=["s.>"]))
    s.fill("s.a")
    assert ok(login(server, "admin").api("ACCOUNT.PURGE.APP"))["initiated"]
    eventually(lambda: ok(s.client.api("INFO"))["streams"] == 0)


def test_a_stream_as_large_as_its_accounts_limit_goes_on_dropping_its_oldest(start):
    """nats-server 2.15.3 fails this: a size that the account was allowed to reserve must not end all publishing."""
    server = start(config=tenant("jetstream { max_file: 1MB, max_mem: 0 }"), jetstream=True)
    s = Stream(login(server, "app"))
    ok(s.create(subjects=["s.>"], max_bytes=1 << 20, discard="old"))
    for _ in range(15):
        ok(s.publish("s.a", NOISE))


def test_a_crowd_of_connections_does_not_take_the_descriptors_that_a_stream_needs(js):
    """When descriptors run out, new connections wait and those that are in can still publish."""
    s = stream(js)
    s.fill("s.a")
    resource.prlimit(js.process.pid, resource.RLIMIT_NOFILE, (100, 100))
    crowd = [socket.create_connection((HOST, js.port)) for _ in range(120)]
    try:
        time.sleep(1)
        for _ in range(20):
            ok(s.publish("s.a", NOISE))
    finally:
        for sock in crowd:
            sock.close()
