"""The streams of a broker as a whole: switching them on, listing, placing and purging them."""

import signal
import urllib.request

from jetstream_helpers import Stream, error, ok, pick, stream
from wire import HOST, Client, Server, eventually

RELOADED = "Reloaded server configuration"
NO_RESPONDERS = (503, "")


def accounts(app: str = "jetstream: enabled") -> str:
    def account(name: str, body: str) -> str:
        return f"{name} {{\nusers: [{{user: {name}, password: pw}}]\n{body}\n}}\n"

    members = account("SYS", "") + account("APP", app) + account("OTHER", "jetstream: enabled")
    return f"accounts {{\n{members}}}\nsystem_account: SYS\n"


def login(server: Server, name: str) -> Client:
    return server.client(user=name, **{"pass": "pw"})


def reload(server: Server, text: str, outcome: str = RELOADED) -> None:
    before = server.log.count(outcome)
    (server.folder / "server.conf").write_text(text)
    server.send_signal(signal.SIGHUP)
    eventually(lambda: server.log.count(outcome) > before)


def filled(client: Client, name: str, **settings: str) -> Stream:
    handle = Stream(client, name)
    ok(handle.create(**settings))
    handle.fill(name)
    return handle


def test_a_reload_opens_the_streams_on_disk_and_can_switch_them_off_and_on_again(start, tmp_path):
    on = f'jetstream {{ store_dir: "{tmp_path}/store" }}'
    first = start(config=on)
    names = [filled(first.client(), f"S{number}").name for number in range(6)]
    server = start(config="", monitor=True)
    client = server.client()
    reload(server, on, "another broker has it open")
    assert client.request("$JS.API.INFO").status == NO_RESPONDERS and not server.client().info.get("jetstream")
    first.stop()
    for seq in [2, 3]:
        reload(server, on)
        assert [Stream(client, name).publish(name)["seq"] for name in names] == [seq] * 6
        assert server.client().info["jetstream"] and server.monitor("/jsz")["streams"] == 6
        reload(server, "")
        assert client.request("$JS.API.INFO").status == client.request("S0").status == NO_RESPONDERS
    assert server.stop() == 0
    assert Stream(start(config=on).client(), "S5").stored() == [1, 2, 3]


def test_a_refused_reload_leaves_jetstream_off_and_the_store_free(start, tmp_path):
    server, on = start(config=""), f'jetstream {{ store_dir: "{tmp_path}/store" }}'
    reload(server, f'{on}\npid_file: "{tmp_path}/missing/pid"', "Failed to reload")
    assert server.client().request("$JS.API.INFO").status == NO_RESPONDERS
    stream(start(config=on)).fill("s.a")


def test_a_purge_deletes_every_stream_of_one_account_before_it_is_answered(start):
    server = start(config=accounts(), jetstream=True)
    app, other, admin = (login(server, name) for name in ["APP", "OTHER", "SYS"])
    for number in range(6):
        filled(app, f"S{number}", storage=["file", "memory"][number % 2]).consumer()
    filled(other, "APP")
    for client in [app, other]:
        assert error(client.api("ACCOUNT.PURGE.APP")) == (500, 10051)
    assert ok(app.api("INFO"))["streams"] == 6
    assert admin.api("ACCOUNT.PURGE.APP")["initiated"] and admin.api("ACCOUNT.PURGE.NOBODY")["initiated"]
    assert pick(app.api("INFO"), "streams", "consumers", "storage", "memory") == (0, 0, 0, 0)
    server.restart(signal.SIGKILL)
    assert [login(server, name).api("INFO")["streams"] for name in ["APP", "OTHER"]] == [0, 1]


def test_streams_that_no_account_serves_are_reported_and_can_be_purged(start):
    def metrics() -> str:
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        return str(opener.open(f"http://{HOST}:{server.http_port}/metrics").read().decode())

    server = start(config=accounts(), jetstream=True, monitor=True)
    size = filled(login(server, "APP"), "S").state("bytes")
    (server.folder / "server.conf").write_text(accounts(app=""))
    server.restart()
    detail = {"account": "APP", "name": "S", "storage": "file", "messages": 1, "bytes": size}
    assert server.monitor("/jsz")["unserved"] == {"streams": 1, "messages": 1, "bytes": size, "stream_detail": [detail]}
    assert "corelay_jetstream_unserved_streams 1\n" in metrics()
    assert f'corelay_unserved_stream_bytes{{account="APP",stream="S"}} {size}\n' in metrics()
    assert login(server, "SYS").api("ACCOUNT.PURGE.APP")["initiated"]
    assert "unserved" not in server.monitor("/jsz") and "corelay_jetstream_unserved_streams 0\n" in metrics()
    assert not any((server.folder / "store/jetstream/streams").iterdir())


def test_an_account_without_jetstream_reserves_nothing_of_the_server(start):
    limit = "jetstream { max_file: 1000 }\n"
    server = start(config=limit + accounts(), jetstream=True)
    ok(Stream(login(server, "APP")).create(max_bytes=600))
    other = Stream(login(server, "OTHER"))
    assert error(other.create(max_bytes=600)) == (500, 10047)
    reload(server, limit + accounts(app=""))
    ok(other.create(max_bytes=600))
    reload(server, limit + accounts())
    assert error(other.update(max_bytes=601)) == (500, 10047)
    ok(Stream(login(server, "APP")).api("DELETE"))
    ok(other.update(max_bytes=1000))


def test_a_placement_is_held_to_the_servers_tags_when_it_is_set(start):
    server = start(config="server_tags: [ssd]", jetstream=True)
    s = stream(server, placement={"tags": ["SSD", "!old"]})
    assert error(Stream(s.client, "T").create(placement={"tags": ["hdd"]})) == (400, 10005)
    assert error(s.update(placement={"tags": ["!ssd"]})) == (400, 10005)
    reload(server, "server_tags: [hdd]")
    ok(s.update(max_msgs=5))
    ok(Stream(s.client, "T").create(placement={"tags": ["hdd"]}))


def test_pages_and_the_accounts_sums_follow_creates_updates_and_deletes(js):
    client, names = js.client(), [f"S{number:03}" for number in range(300)]
    for name in reversed(names):
        ok(Stream(client, name).create(storage="memory", subjects=[f"{name}.a", f"all.{name}"], max_bytes=100))
    ok(Stream(client, names.pop(7)).api("DELETE"))
    moved = Stream(client, "S000")
    ok(moved.update(subjects=["moved"], max_bytes=200))
    moved.fill("moved")
    pages = [client.api("STREAM.LIST", {"offset": offset})["streams"] for offset in [0, 256]]
    assert [info["config"]["name"] for page in pages for info in page] == names
    assert client.api("STREAM.NAMES", {"subject": "all.>", "offset": 1})["streams"] == names[2:]
    assert client.api("STREAM.NAMES", {"subject": "*"})["streams"] == ["S000"]
    assert pick(client.api("INFO"), "streams", "reserved_memory", "memory") == (299, 30_000, moved.state("bytes"))
    ok(Stream(client, "T").create(subjects=["S000.a", "S007.>"]))
