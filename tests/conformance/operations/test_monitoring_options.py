"""The query options of the HTTP endpoints, their refusals, and HTTP itself."""

import http.client
import json
import socket
from urllib.error import HTTPError

import pytest

from jetstream_helpers import nanos, pick, stream
from wire import HOST, TIMEOUT, eventually, free_port

ACCOUNTS = """
accounts {
  A { users: [{user: a, password: pw}], exports: [{service: ask, accounts: [B]}], mappings: {old: new} }
  B { users: [{user: b, password: pw}], imports: [{service: {account: A, subject: ask}, to: query}] }
}
"""


def refusal(server, path):
    with pytest.raises(HTTPError) as caught:
        server.monitor(path)
    with caught.value as error:
        return error.code, error.read().decode()


def connections(server, query):
    return server.monitor(f"/connz?{query}")["connections"]


def test_bad_options_get_a_400_that_names_them(start):
    server = start(monitor=True)
    for path, text in [
        ("/connz?auth=maybe", "Error decoding boolean for 'auth'"),
        ("/connz?limit=x", "Error decoding int for 'limit'"),
        ("/connz?cid=-1", "Error decoding uint64 for 'cid'"),
        ("/connz?state=ajar", "Error decoding state for ajar"),
        ("/connz?sort=stop", "sort by stop only valid on closed connections"),
        ("/subsz?test=a.*", "invalid test subject"),
        ("/accountz?acc=Z", "Account Z does not exist"),
        ("/accstatz?unused=2", "Error decoding boolean for 'unused'"),
        ("/jsz?offset=x", "Error decoding int for 'offset'"),
        ("/healthz?stream=S", "must not be empty when checking stream health"),
    ]:
        code, body = refusal(server, path)
        assert code == 400 and text in body, path


def test_connz_filters_by_user_and_account_and_shows_them_only_when_asked(start, login):
    server = start(config=ACCOUNTS, monitor=True)
    a, b = login(server, "a"), login(server, "b")
    a.send("SUB x.* workers 7\r\nUNSUB 7 5\r\n")
    a.flush()
    (entry,) = connections(server, "acc=A&auth=1&subs=detail")
    assert pick(entry, "authorized_user", "account", "subscriptions_list") == ("a", "A", None)
    detail = {"subject": "x.*", "qgroup": "workers", "sid": "7", "msgs": 0, "max": 5, "cid": a.info["client_id"]}
    assert entry["subscriptions_list_detail"] == [detail]
    (entry,) = connections(server, "user=b")
    assert pick(entry, "cid", "authorized_user", "account") == (b.info["client_id"], None, None)
    assert not connections(server, "acc=Z") and not connections(server, "mqtt_client=m")


def test_connz_sorts_by_activity_and_traffic(start):
    server = start(monitor=True)
    first, second = server.client(name="first"), server.client(name="second")
    second.sub("a")
    first.pub("a", "x")
    first.flush()
    second.next()
    first.pub("unheard", "x" * 10)
    first.flush()
    eventually(lambda: server.monitor("/connz")["total"] == 2)
    for sort, top in {"last": "first", "idle": "second", "uptime": "second", "bytes_to": "second"}.items():
        assert connections(server, f"sort={sort}")[0]["name"] == top, sort


def test_the_last_closed_connections_are_remembered_with_their_reasons(start):
    server = start(config="max_closed_clients: 3", monitor=True)
    eventually(lambda: connections(server, "state=closed"))
    stays = server.client(name="stays")
    for name in "abcd":
        client = server.client(name=name)
        client.sub(f"of.{name}")
        if name == "d":
            client.send("NONSENSE\r\n")
            assert client.closed()
        client.close()
        eventually(lambda cid=client.info["client_id"]: connections(server, f"state=closed&cid={cid}"))
    closed = connections(server, "state=closed&subs=1&sort=stop")
    assert [pick(entry, "name", "reason", "subscriptions_list") for entry in closed] == [
        ("d", "Protocol Violation", ["of.d"]),
        ("c", "Client Closed", ["of.c"]),
        ("b", "Client Closed", ["of.b"]),
    ]
    assert nanos(closed[0]["start"]) < nanos(closed[0]["stop"])
    assert [entry["name"] for entry in connections(server, "state=all")] == ["stays", "b", "c", "d"]
    assert not connections(server, f"state=closed&cid={stays.info['client_id']}")


def test_stale_and_slow_clients_are_counted(start):
    server = start(config='ping_interval: "50ms", ping_max: 1', monitor=True)
    server.client()
    eventually(lambda: server.monitor("/varz")["stale_connections"] == 1)
    server = start(config='max_payload: 64KB, max_pending: 128KB, write_deadline: "200ms"', monitor=True)
    server.client().sub("a")
    publisher = server.client()

    def overwhelmed():
        for _ in range(32):
            publisher.pub("a", bytes(60_000))
        return server.monitor("/varz")["slow_consumers"] >= 1

    eventually(overwhelmed)


def test_a_token_is_never_shown_and_a_name_stays_text(start):
    server = start("--auth", "s3cret", monitor=True)
    name = '<b>"\\\n\u2028é'
    server.client(auth_token="s3cret", name=name).close()
    server.client(auth_token="s3cret", name=name)
    eventually(lambda: [it.get("name") for it in connections(server, "state=closed")].count(name) == 1)
    shown = connections(server, "state=all&auth=1")
    assert [it["authorized_user"] for it in shown if it.get("name") == name] == ["[REDACTED]"] * 2
    assert "s3cret" not in json.dumps([shown, server.monitor("/varz")])


def test_accountz_and_accstatz_describe_accounts_and_their_traffic(start, login):
    server = start(config=ACCOUNTS, monitor=True)
    a = login(server, "a")
    a.sub("x")
    a.pub("x", "hello")
    a.next()
    assert sorted(server.monitor("/accountz")["accounts"]) == ["$G", "$SYS", "A", "B"]
    detail = server.monitor("/accountz?acc=A")["account_detail"]
    assert pick(detail, "account_name", "client_connections", "jetstream_enabled") == ("A", 1, False)
    assert detail["mappings"] == {"old": [{"subject": "new", "weight": 100}]}
    assert detail["exports"] == [
        {"subject": "ask", "type": "service", "response_type": "Singleton", "approved_accounts": ["B"]}
    ]
    imports = server.monitor("/accountz?acc=B")["account_detail"]["imports"]
    assert ("ask", "A", "query") in [pick(entry, "subject", "account", "local_subject") for entry in imports]
    eventually(lambda: [it["sent"]["msgs"] for it in server.monitor("/accstatz")["account_statz"]] == [1])
    (stat,) = server.monitor("/accstatz")["account_statz"]
    assert (stat["acc"], stat["conns"], stat["received"]["bytes"], stat["sent"]["bytes"]) == ("A", 1, 5, 5)
    assert len(server.monitor("/accstatz?unused=1")["account_statz"]) == 4


def test_subsz_pages_through_one_accounts_subscriptions(start, login):
    server = start(config=ACCOUNTS, monitor=True)
    login(server, "b").sub("s")
    a = login(server, "a")
    a.send("".join(f"SUB s {sid}\r\n" for sid in range(5)))
    a.flush()
    page = server.monitor("/subscriptionsz?subs=1&acc=A&test=s&offset=3&limit=4")
    assert pick(page, "total", "offset", "limit") == (5, 3, 4)
    assert [entry["account"] for entry in page["subscriptions_list"]] == ["A", "A"]


def test_jsz_names_a_lone_server_as_each_streams_leader(start):
    server = start("--name", "north", jetstream=True, monitor=True)
    stream(server)
    (account,) = server.monitor("/jsz?acc=$G&streams=1")["account_details"]
    assert [detail["cluster"] for detail in account["stream_detail"]] == [{"leader": "north"}]


def test_healthz_checks_one_stream_or_consumer(start):
    server = start(jetstream=True, monitor=True)
    stream(server).consumer()
    assert server.monitor("/healthz?account=$G&stream=S&consumer=C") == {"status": "ok"}
    code, body = refusal(server, "/healthz?account=$G&stream=T")
    error = 'JetStream stream "T" not found on account "$G"'
    assert (code, json.loads(body)) == (404, {"status": "unavailable", "error": error})
    code, body = refusal(server, "/healthz?account=$G&stream=S&consumer=D&details=1")
    (detail,) = json.loads(body)["errors"]
    assert (code, *pick(detail, "type", "stream", "consumer")) == (404, "CONSUMER", "S", "D")


def test_one_connection_takes_many_requests_under_the_base_path(start):
    server = start(config='http_base_path: "/nats"', monitor=True)
    web = http.client.HTTPConnection(HOST, server.http_port, timeout=TIMEOUT)
    answers, sockets = [], set()
    for method, path in [("HEAD", "/nats/healthz"), ("GET", "/varz"), ("GET", "/nats"), ("GET", "/nats/varz")]:
        web.request(method, path)
        sockets.add(web.sock)
        response = web.getresponse()
        answers.append((response.status, response.headers, response.read()))
    web.close()
    assert len(sockets) == 1 and [status for status, _, _ in answers] == [200, 404, 200, 200]
    (_, headers, body), _, (_, _, page), (_, _, varz) = answers
    assert (body, headers["Content-Type"], headers["Access-Control-Allow-Origin"]) == (b"", "application/json", "*")
    assert b"/nats/connz" in page and json.loads(varz)["http_req_stats"] == {"/": 1, "/healthz": 1, "/varz": 1}


def test_https_uses_the_client_ports_certificate_and_asks_for_none(start, ca):
    port = free_port()
    start(config=f"https_port: {port}\n{ca.block('verify: true')}")

    def dial():
        try:
            return socket.create_connection((HOST, port), TIMEOUT)
        except ConnectionRefusedError:
            return None

    web = http.client.HTTPConnection(HOST)
    web.sock = ca.wrap(eventually(dial))
    for _ in range(2):
        web.request("GET", "/varz")
        varz = json.load(web.getresponse())
        assert pick(varz, "https_port", "http_port", "tls_required", "tls_verify") == (port, 0, True, True)
        assert 23 < (nanos(varz["tls_cert_not_after"]) - nanos(varz["now"])) / 3600e9 <= 24
    web.close()
