"""The rest of $SYS: orders, filters, compression, what other accounts may ask, and the server's own events."""

import gzip
import json
import signal

import pytest

from jetstream_helpers import pick

CONFIG = """
server_name: north-1
server_tags: [blue]
system_account: OPS
accounts {
  OPS { users: [{user: admin, password: pw}] }
  A { users: [{user: a, password: pw}] }
  B { users: [{user: b, password: pw}] }
}
"""


@pytest.fixture
def server(start):
    return start(config=CONFIG)


@pytest.fixture
def admin(server, login):
    return login(server, "admin")


def ask(admin, name, **options):
    return admin.request(f"$SYS.REQ.SERVER.{admin.info['server_id']}.{name}", json.dumps(options)).json()


def test_every_report_is_served_and_an_unknown_one_has_no_responders(admin):
    fields = {"SUBSZ": "num_subscriptions", "ROUTEZ": "routes", "GATEWAYZ": "inbound_gateways", "LEAFZ": "leafs"}
    for name, field in (fields | {"ACCOUNTZ": "accounts", "JSZ": "disabled"}).items():
        assert field in ask(admin, name)["data"], name
    assert ask(admin, "HEALTHZ")["data"] == {"status": "ok", "status_code": 200}
    assert pick(ask(admin, "IDZ"), "name", "id") == ("north-1", admin.info["server_id"])
    assert ask(admin, "STATSZ")["server"]["seq"] < ask(admin, "STATSZ")["server"]["seq"]
    assert admin.request("$SYS.REQ.SERVER.PING.NOTHINGZ").status[0] == 503


def test_bad_options_get_errors(admin):
    assert ask(admin, "CONNZ", limit="many")["error"]["code"] == 400
    assert ask(admin, "CONNZ", sort="colour")["error"] == {"code": 500, "description": "invalid sorting option: colour"}


def test_only_a_server_that_fits_the_filter_answers(admin):
    sid = admin.sub("answers.*")
    misses = [{"server_name": "south"}, {"server_name": "north", "exact_match": True}, {"tags": ["blue", "red"]}]
    for index, options in enumerate([*misses, {"cluster": "c"}, {"server_name": "north", "tags": ["blue"]}]):
        admin.pub("$SYS.REQ.SERVER.PING.VARZ", json.dumps(options), reply=f"answers.{index}")
    assert admin.next(sid).subject == "answers.4"


def test_a_report_is_compressed_on_request_and_may_exceed_max_payload(start, login):
    admin = login(start(config=CONFIG + "max_payload: 256, max_subscriptions: 5"), "admin")
    assert len(admin.request("$SYS.REQ.SERVER.PING.VARZ").data) > 256
    answer = admin.request("$SYS.REQ.SERVER.PING.VARZ", headers={"Accept-Encoding": "gzip"})
    assert answer.headers["Content-Encoding"] == "gzip"
    assert json.loads(gzip.decompress(answer.data))["data"]["max_payload"] == 256
    answer = admin.request("$SYS.REQ.SERVER.PING.VARZ", headers={"Accept-Encoding": "snappy"})
    assert answer.headers["Content-Encoding"] == "snappy" and answer.data[4:10] == b"sNaPpY"


def test_kick_closes_one_client_and_ldm_asks_one_to_leave(server, admin, login):
    sid = admin.sub("$SYS.ACCOUNT.A.DISCONNECT")
    kicked, asked = login(server, "a"), login(server, "b", protocol=1)
    assert "error" not in ask(admin, "KICK", cid=kicked.info["client_id"])
    assert kicked.closed() and admin.next(sid).json()["reason"] == "Kicked"
    assert ask(admin, "KICK", cid=999)["error"]["description"] == "no such client or leafnode id"
    assert "error" not in ask(admin, "LDM", cid=asked.info["client_id"])
    while b'"ldm":true' not in asked.line():
        pass
    asked.flush()


def test_reload_reads_the_config_again_or_says_why_not(server, admin):
    (server.folder / "server.conf").write_text(CONFIG + "max_payload: 4096")
    assert "error" not in ask(admin, "RELOAD")
    assert ask(admin, "VARZ")["data"]["max_payload"] == 4096
    (server.folder / "server.conf").write_text(CONFIG + "nonsense: 1")
    assert "nonsense" in ask(admin, "RELOAD")["error"]["description"]


def test_requests_about_one_account(server, admin, login):
    login(server, "a").sub("x.y")
    login(server, "a").sub("other")

    def about(name, **options):
        return admin.request(f"$SYS.REQ.ACCOUNT.A.{name}", json.dumps(options)).json()

    assert about("INFO")["data"]["client_connections"] == 2 and about("CONNS")["conns"] == 2
    assert about("CONNZ", filter_subject="x.*")["data"]["num_connections"] == 1
    assert [entry["subject"] for entry in about("SUBSZ", test="x.y")["data"]["subscriptions_list"]] == ["x.y"]
    assert about("JSZ")["error"]["description"] == "jetstream not enabled"
    stats = admin.request("$SYS.REQ.ACCOUNT.PING.STATZ").json()["data"]["account_statz"]
    assert {"A", "OPS"} <= {stat["acc"] for stat in stats}
    assert admin.request("$SYS.REQ.ACCOUNT.NSUBS", json.dumps({"acc": "A", "subject": "x.y"})).json() == 1
    admin.sub("own.a", "workers")
    assert admin.request("$SYS.DEBUG.SUBSCRIBERS", "own.* workers").json() == 1


def test_an_account_learns_of_itself_only_whatever_it_asks_for(server, login):
    a, b = login(server, "a"), login(server, "b")
    options = {"acc": "B", "accounts": ["B"], "auth": True, "state": 2}
    for subject in ["$SYS.REQ.SERVER.PING.CONNZ", "$SYS.REQ.ACCOUNT.PING.CONNZ"]:
        found = a.request(subject, json.dumps(options)).json()["data"]["connections"]
        assert [entry["account"] for entry in found] == ["A"]
        assert not a.request(subject, json.dumps({"cid": b.info["client_id"]})).json()["data"]["connections"]
    stats = a.request("$SYS.REQ.ACCOUNT.PING.STATZ", json.dumps(options)).json()["data"]["account_statz"]
    assert [stat["acc"] for stat in stats] == ["A"]
    assert a.request("$SYS.REQ.ACCOUNT.B.CONNZ").status[0] == 503


def test_a_failed_login_is_an_event_without_its_password(server, admin, admits):
    sid = admin.sub("$SYS.SERVER.*.CLIENT.AUTH.ERR")
    assert not admits(server, "wr0ng", user="a")
    event = admin.next(sid)
    assert (event.json()["client"]["user"], event.json()["reason"]) == ("a", "Authentication Failure")
    assert b"wr0ng" not in event.data


def test_connection_counts_and_heartbeats_are_published(server, admin, login):
    counts, heartbeats = admin.sub("$SYS.ACCOUNT.A.SERVER.CONNS"), admin.sub("$SYS.SERVER.*.STATSZ")
    client = login(server, "a")
    assert pick(admin.next(counts).json(), "acc", "conns") == ("A", 1)
    client.close()
    assert admin.next(counts).json()["conns"] == 0
    assert admin.next(heartbeats, 12).json()["statsz"]["connections"] >= 1


@pytest.mark.parametrize(("number", "event"), [(signal.SIGINT, "SHUTDOWN"), (signal.SIGUSR2, "LAMEDUCK")])
def test_the_server_announces_its_end(server, admin, number, event):
    sid = admin.sub(f"$SYS.SERVER.*.{event}")
    server.send_signal(number)
    assert admin.next(sid).json()["id"] == admin.info["server_id"]
