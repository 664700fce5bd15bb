"""What corelay's monitoring adds: shards, metrics, and a port that bad clients cannot wear down."""

import contextlib
import json
import socket
import urllib.request

import pytest
from prometheus_client.openmetrics.parser import text_string_to_metric_families as read_open_metrics
from prometheus_client.parser import text_string_to_metric_families as read_prometheus

from jetstream_helpers import stream
from wire import HOST, TIMEOUT, eventually


@pytest.fixture
def dial():
    with contextlib.ExitStack() as stack:
        yield lambda server: stack.enter_context(socket.create_connection((HOST, server.http_port), 2 * TIMEOUT))


def scrape(server):
    """Every sample, after both of Prometheus's parsers have accepted the text."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{HOST}:{server.http_port}/metrics", timeout=TIMEOUT) as response:
        text = response.read().decode()
    assert list(read_prometheus(text))
    return [sample for family in read_open_metrics(text) for sample in family.samples]


def total(samples, name, **labels):
    return sum(it.value for it in samples if it.name == f"corelay_{name}" and labels.items() <= it.labels.items())


def read_to_end(sock):
    return b"".join(iter(lambda: sock.recv(1 << 16), b""))


def test_connections_and_streams_name_their_shards(start):
    server = start("--shards", "2", jetstream=True, monitor=True)
    eventually(lambda: server.monitor("/connz?state=closed")["total"] == 1)
    for name in "ST":
        assert "error" not in server.client().api(f"STREAM.CREATE.{name}", {"name": name})
    server.client()
    assert {entry["shard"] for entry in server.monitor("/connz")["connections"]} == {0, 1}
    (account,) = server.monitor("/jsz?streams=1")["account_details"]
    assert {detail["shard"] for detail in account["stream_detail"]} == {0, 1}


def test_metrics_count_by_shard_account_and_stream(start):
    server = start(jetstream=True, monitor=True)
    stream(server).fill("s.a", "s.b")
    odd = 'a"b{c}=é'
    assert "error" not in server.client().api(f"STREAM.CREATE.{odd}", {"name": odd, "subjects": ["odd"]})
    samples = scrape(server)
    assert total(samples, "stream_messages", account="$G", stream="S") == 2
    assert {it.labels["stream"] for it in samples if "stream" in it.labels} == {"S", odd}
    received = server.monitor("/varz")["in_msgs"]
    assert total(samples, "shard_received_messages_total") == received == 4
    assert total(samples, "account_received_messages_total", account="$G") == received
    assert total(samples, "healthy") == 1


def test_counters_keep_what_closed_connections_did(start):
    server = start(monitor=True)
    client = server.client()
    client.sub("a")
    client.pub("a", "hello")
    client.next()
    before = scrape(server)
    client.close()
    eventually(lambda: total(scrape(server), "shard_connections") + total(scrape(server), "shard_subscriptions") == 0)
    after = scrape(server)
    assert total(after, "shard_sent_bytes_total") == total(after, "account_received_bytes_total") == 5
    assert all(old.value <= new.value for old, new in zip(before, after, strict=True) if old.name.endswith("_total"))


def test_idle_and_half_finished_requests_starve_nobody_and_time_out(start, dial):
    server = start(monitor=True)
    stuck = [dial(server) for _ in range(300)]
    for sock in stuck[::2]:
        sock.sendall(b"GET /varz HTTP/1.1\r\nHost: ")
    dial(server).sendall(b"GET /varz HTTP/1.1\r\n\r\n" * 2000)
    assert server.monitor("/healthz") == {"status": "ok"} and server.monitor("/varz")["port"] == server.port
    assert [read_to_end(sock) for sock in stuck[:2]] == [b"", b""]


def test_malformed_and_endless_requests_are_refused(start, dial):
    server = start(monitor=True)
    for request, status in [(b"\x16\x03\x01", b"400"), (b"GET / HTTP/1.1\r\nCookie: " + b"x" * 100_000, b"431")]:
        sock = dial(server)
        sock.sendall(request)
        assert read_to_end(sock).split()[1] == status


def test_a_request_may_have_60_kb_of_cookies_and_blank_lines_before_it(start, dial):
    sock = dial(start(monitor=True))
    request = b"\r\n\r\nGET /healthz HTTP/1.1\r\nCookie: " + b"x" * 60_000 + b"\r\n"
    sock.sendall(request + b"\r\n" + request + b"Connection: close\r\n\r\n")
    assert read_to_end(sock).count(b"HTTP/1.1 200 ") == 2


def test_pipelined_requests_are_answered_in_order_and_a_body_is_no_request(start, dial):
    sock = dial(start(monitor=True))
    body = b"GET /leafz HTTP/1.1\r\n\r\n"
    sock.sendall(b"GET /routez HTTP/1.1\r\n\r\nPOST /healthz HTTP/1.1\r\nContent-Length: %d\r\n\r\n" % len(body) + body)
    _, routez, healthz = read_to_end(sock).split(b"HTTP/1.1 200 OK")
    assert b"num_routes" in routez and healthz.endswith(b'{"status":"ok"}')


def test_a_long_list_arrives_whole(start):
    server = start(monitor=True)
    client = server.client()
    client.send("".join(f"SUB s.{sid} {sid}\r\n" for sid in range(20_000)))
    client.flush()
    (entry,) = server.monitor(f"/connz?subs=detail&cid={client.info['client_id']}")["connections"]
    assert sorted(int(sub["sid"]) for sub in entry["subscriptions_list_detail"]) == list(range(20_000))


def test_the_brokers_own_client_is_hidden_and_beyond_clients_limits(start):
    accounts = "system_account: OPS, accounts { OPS { users: [{user: admin, password: pw}] } }"
    server = start(config=f'{accounts}\nmax_connections: 2, max_control_line: 200, ping_interval: "1m"', monitor=True)
    eventually(lambda: server.monitor("/connz?state=closed")["total"] == 1)
    admin = server.client(user="admin", **{"pass": "pw"})
    varz = admin.request("$SYS.REQ.SERVER.PING.VARZ").json()["data"]
    assert (varz["connections"], varz["subscriptions"], varz["in_msgs"]) == (1, 1, 1)
    kick = admin.request(f"$SYS.REQ.SERVER.{admin.info['server_id']}.KICK", json.dumps({"cid": 2**64 - 1}))
    assert kick.json()["error"]["code"] == 500
