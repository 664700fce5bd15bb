"""JetStream in several accounts: what each has to itself, its limits, and what restarts and reloads do to it."""

import json
import os
import subprocess

import pytest

from jetstream_helpers import MS, Consumer, Stream, bodies, both_signals, both_storages, error, ok, pick, receive
from wire import HOST, eventually, free_port

ON = "jetstream: enabled"
NOT_ENABLED = (503, 10039)


def accounts(**bodies):
    """An `accounts` block in which account A has the user "a", and so on."""
    blocks = (f"{key} {{\nusers: [{{user: {key.lower()}, password: pw}}]\n{body}\n}}" for key, body in bodies.items())
    return "accounts {\n" + "\n".join(blocks) + "\n}\n"


def created(client, name="S", **config):
    handle = Stream(client, name)
    ok(handle.create(**{"subjects": [f"{name.lower()}.>"]} | config))
    return handle


def restart_with(server, config):
    (server.folder / "server.conf").write_text(config)
    server.restart()


@pytest.fixture
def limited(start, login):
    """`limited(limits)` is a client of an account with these limits, beside one that has none."""

    def limited(limits):
        server = start(config=accounts(A=f"jetstream {{ {limits} }}", B=ON), jetstream=True)
        return login(server, "a"), login(server, "b")

    return limited


def test_streams_of_one_name_and_subject_share_nothing(start, login):
    server = start(config=accounts(A=ON, B=ON), jetstream=True)
    a, b = (created(login(server, user), allow_direct=True) for user in "ab")
    a.fill("s.a", "s.a")
    ok(b.publish("s.b", "theirs"))
    ours, theirs = a.consumer(), b.consumer()
    message = ours.one()
    assert (bodies([message, theirs.one()]), a.direct(seq=1).data, b.direct(seq=1).data) == (
        ["1", "theirs"],
        b"1",
        b"theirs",
    )
    theirs.ack(message)
    assert (ours.info("num_ack_pending"), theirs.info("num_ack_pending")) == (1, 0)
    ok(b.api("DELETE"))
    assert (a.span(), b.client.request("s.a").status[0]) == ((2, 1, 2), 503)
    assert not ok(b.client.api("STREAM.NAMES"))["streams"]


def test_nothing_that_a_stream_says_is_heard_in_another_account(start, login, received):
    server = start(config=accounts(A=ON, B=ON, C=""), jetstream=True)
    eavesdroppers = [login(server, user) for user in "bc"]
    for client in eavesdroppers:
        client.sub(">")
        client.sub("out")
    auditor = login(server, "a")
    audits = auditor.sub("$JS.EVENT.ADVISORY.API")
    handle = created(login(server, "a"), allow_direct=True)
    handle.fill("s.a")
    pushing = handle.consumer("P", deliver_subject="out", flow_control=True, idle_heartbeat=100 * MS)
    assert pushing.info("push_bound", "num_pending") == (None, 1)
    pulling = handle.consumer()
    pulling.ack(pulling.one(), body="+TERM")
    assert handle.direct(seq=1).data == b"1"
    assert handle.client.next(handle.client.sub("out")).data == b"1"
    ok(handle.api("DELETE"))
    assert auditor.next(audits).json()["client"]["acc"] == "A"
    assert [received(client, handle.client) for client in eavesdroppers] == [[], []]


def test_another_account_cannot_publish_pull_get_or_acknowledge(start, login):
    server = start(config=accounts(A=ON, B=ON), jetstream=True)
    handle, other = created(login(server, "a"), allow_direct=True), login(server, "b")
    handle.fill("s.a", "s.a")
    consumer = handle.consumer()
    message = consumer.one()
    inbox, sid = other.inbox()
    for subject in ["s.a", consumer.next_subject, "$JS.API.DIRECT.GET.S.s.a", message.reply]:
        other.pub(subject, "", inbox)
    assert all(answer.status or "error" in answer.json() for answer in other.drain(sid))
    assert error(other.api("STREAM.DELETE.S")) == (404, 10059)
    assert (handle.span(), consumer.info("num_ack_pending", "num_pending")) == ((2, 1, 2), (1, 1))


def test_usage_and_requests_are_counted_by_account(start, login):
    server = start(config=accounts(A=ON, B=ON), jetstream=True)
    handle, other = created(login(server, "a"), max_bytes=5000), login(server, "b")
    handle.fill("s.a")
    handle.consumer()
    error(handle.client.api("STREAM.INFO.NONE"))
    own, theirs = handle.client.api("INFO"), other.api("INFO")
    fields = ("streams", "consumers", "storage", "reserved_storage")
    assert (pick(own, *fields), pick(own["api"], "total", "errors")) == ((1, 1, handle.state("bytes"), 5000), (3, 1))
    assert (pick(theirs, *fields), pick(theirs["api"], "total", "errors")) == ((0, 0, 0, 0), (0, 0))


def test_the_api_refuses_accounts_without_jetstream_and_the_system_account(start, login):
    config = accounts(A=ON, B="", SYS="") + "system_account: SYS\nauthorization { users: [{user: g, password: pw}] }"
    server = start(config=config, jetstream=True)
    for user in ("b", "g", "sys"):
        client = login(server, user)
        assert error(client.api("INFO")) == error(client.api("STREAM.NAMES")) == NOT_ENABLED
        refusal = Stream(client).create()
        kind = "system" if user == "sys" else "stream_create"
        assert (error(refusal), refusal["type"]) == (NOT_ENABLED, f"io.nats.jetstream.api.v1.{kind}_response")


def test_the_global_account_keeps_jetstream_beside_a_system_account(start):
    server = start(config=accounts(SYS="") + "system_account: SYS", jetstream=True)
    created(server.client()).fill("s.a")


@both_storages
def test_an_account_is_refused_messages_beyond_its_bytes_until_it_makes_room(limited, storage):
    client, other = limited("max_mem: 1000, max_file: 1000")
    one, two = created(client, storage=storage), created(client, "T", storage=storage)
    ok(one.publish("s.a", "x" * 600))
    assert error(two.publish("t.a", "x" * 600)) == (400, 10002)
    ok(created(other, storage=storage).publish("s.a", "x" * 2000))
    ok(one.purge())
    assert ok(two.publish("t.a", "x" * 600))["seq"] == 1


@pytest.mark.parametrize(("storage", "refusal"), [("file", (500, 10047)), ("memory", (500, 10028))])
def test_max_bytes_is_reserved_from_the_accounts_limit(limited, storage, refusal):
    client, other = limited("max_mem: 1000, max_file: 1000")
    first = created(client, storage=storage, max_bytes=600)
    assert error(Stream(client, "T").create(storage=storage, max_bytes=401)) == refusal
    created(client, "T", storage=storage, max_bytes=400)
    assert error(first.update(max_bytes=601)) == error(Stream(client, "U").create(storage=storage)) == refusal
    ok(first.update(max_bytes=500))
    created(client, "U", storage=storage)
    created(other, storage=storage, max_bytes=5000)


def test_all_accounts_reserve_from_the_servers_limit(start, login):
    server = start(config="jetstream { max_file: 1000 }\n" + accounts(A=ON, B=ON), jetstream=True)
    created(login(server, "a"), max_bytes=600)
    assert error(Stream(login(server, "b")).create(max_bytes=600)) == (500, 10047)


def test_an_account_may_demand_and_cap_each_streams_max_bytes(limited):
    client, other = limited("max_bytes_required: true, memory_max_stream_bytes: 100, disk_max_stream_bytes: 200")
    limits = client.api("INFO")["limits"]
    assert pick(limits, "max_bytes_required", "memory_max_stream_bytes", "storage_max_stream_bytes") == (True, 100, 200)
    handle = Stream(client)
    assert error(handle.create()) == (400, 10113)
    assert error(handle.create(max_bytes=201)) == error(handle.create(max_bytes=101, storage="memory")) == (400, 10122)
    ok(handle.create(max_bytes=200))
    assert (error(handle.update(max_bytes=201)), error(handle.update(max_bytes=-1))) == ((400, 10122), (400, 10113))
    created(other)


def test_an_account_limits_its_streams_and_the_consumers_of_each(limited):
    client, other = limited("max_streams: 2, max_consumers: 1, max_ack_pending: 7")
    assert error(Stream(client).create(max_consumers=2)) == (400, 10026)
    one, two = created(client), created(client, "T")
    assert (error(Stream(client, "U").create()), error(one.update(max_consumers=2))) == ((400, 10027), (400, 10026))
    created(client)
    assert error(one.try_consumer(max_ack_pending=8)) == (400, 10121)
    assert one.consumer().info("config")["max_ack_pending"] == 7
    assert error(one.try_consumer("D")) == (400, 10026)
    two.consumer()
    assert created(other).consumer().info("config")["max_ack_pending"] == 1000


def test_a_broker_does_not_start_if_its_accounts_are_promised_more_than_it_has(tmp_path):
    config = "jetstream { max_mem: 1000 }\n" + accounts(A="jetstream {max_mem: 600}", B="jetstream {max_mem: 600}")
    (tmp_path / "server.conf").write_text(config)
    command = [os.environ["SERVER_BIN"], "-a", HOST, "-p", str(free_port()), "-sd", "store", "-c", "server.conf"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=15, check=False)
    assert done.returncode == 1 and "insufficient memory resources" in done.stderr


@both_signals
def test_each_stream_returns_to_its_account_after_a_restart(start, login, how):
    server = start(config=accounts(A=ON, B=ON), jetstream=True)
    for user in "ab":
        handle = created(login(server, user))
        ok(handle.publish("s.a", user))
        ok(handle.update(description=user))
        handle.consumer()
    (server.folder / "server.conf").write_text(accounts(NEW=ON, B=ON, A=ON))
    server.restart(how)
    for user in "ab":
        client = login(server, user)
        assert (Consumer(client).one().data.decode(), Stream(client).info()["config"]["description"]) == (user, user)
    assert login(server, "new").api("INFO")["streams"] == 0


def test_streams_wait_on_disk_while_their_account_is_missing_or_has_no_jetstream(start, login):
    server = start(config="", jetstream=True)
    created(server.client()).fill("s.global")
    restart_with(server, accounts(A=ON))
    created(login(server, "a")).fill("s.a", "s.a")
    restart_with(server, accounts(A="", B=ON))
    client = login(server, "a")
    assert (error(client.api("STREAM.INFO.S")), client.request("s.a").status[0]) == (NOT_ENABLED, 503)
    assert login(server, "b").api("INFO")["streams"] == 0
    restart_with(server, "")
    assert [message["subject"] for message in Stream(server.client()).messages()] == ["s.global"]
    restart_with(server, accounts(A=ON))
    assert Stream(login(server, "a")).span() == (2, 1, 2)


def test_a_reload_takes_jetstream_from_an_account_and_gives_it_back(start, login, reload):
    server = start(config=accounts(A=ON, B=ON), jetstream=True, monitor=True)
    handle, bystander = created(login(server, "a")), created(login(server, "b"))
    handle.fill("s.a", "s.a")
    consumer = handle.consumer()
    consumer.ack(consumer.one())
    pushing = handle.consumer("P", deliver_subject="out")
    reload(server, accounts(A="", B=ON))
    assert (error(handle.client.api("INFO")), handle.client.request("s.a").status[0]) == (NOT_ENABLED, 503)
    sid = handle.client.sub("out")
    bystander.fill("s.b")
    assert (handle.client.drain(sid), pick(server.monitor("/jsz"), "accounts", "streams")) == ([], (1, 1))
    reload(server, accounts(A=ON, B=ON))
    assert (bodies(receive(handle.client, sid, 2)), pushing.info("push_bound")) == (["1", "2"], True)
    assert (ok(handle.publish("s.a"))["seq"], consumer.one().data) == (3, b"2")


def test_a_reload_brings_back_the_streams_of_an_account_that_was_missing_at_the_start(start, login, reload):
    server = start(config=accounts(A=ON), jetstream=True, monitor=True)
    handle = created(login(server, "a"))
    handle.fill("s.a")
    handle.consumer()
    restart_with(server, accounts(B=ON))
    reload(server, accounts(A=ON, B=ON, C=""))
    client = login(server, "a")
    assert (ok(Stream(client).publish("s.a"))["seq"], Consumer(client).one().data) == (2, b"1")
    assert error(login(server, "c").api("INFO")) == NOT_ENABLED


def test_the_global_account_keeps_jetstream_when_a_reload_adds_accounts(start, login, reload):
    users = "authorization { users: [{user: g, password: pw}] }\n"
    server = start(config=users, jetstream=True, monitor=True)
    created(login(server, "g")).fill("s.a")
    reload(server, users + accounts(A=ON))
    assert Stream(login(server, "g")).span() == (1, 1, 1)


def test_a_reload_changes_an_accounts_limits_and_raises_the_servers(start, login, reload):
    def config(server_bytes, limits):
        block = f'jetstream {{ store_dir: "store", max_mem: {server_bytes}, max_file: 1MB }}\n'
        return block + accounts(A=f"jetstream {{ {limits} }}")

    server = start(config=config(1000, "max_mem: 1000, max_streams: 1"), monitor=True)
    handle = created(login(server, "a"), storage="memory")
    handle.fill("s.a")
    assert error(handle.publish("s.a", "x" * 2000)) == (400, 10002)
    reload(server, config(9000, "max_mem: 5000, max_streams: 2"))
    assert pick(handle.client.api("INFO")["limits"], "max_memory", "max_streams") == (5000, 2)
    assert server.monitor("/jsz")["config"]["max_memory"] == 9000
    ok(handle.publish("s.a", "x" * 2000))
    created(handle.client, "T")
    reload(server, config(9000, "max_mem: 100, max_streams: 1"))
    assert (error(handle.publish("s.a")), handle.client.api("INFO")["streams"]) == ((400, 10002), 2)


def test_a_reload_turns_jetstream_off_and_on_again(start, reload):
    config = 'jetstream { store_dir: "store" }'
    server = start(config=config, monitor=True)
    handle = created(server.client())
    handle.fill("s.a")
    reload(server, "")
    assert (server.monitor("/jsz")["disabled"], handle.client.request("s.a").status[0]) == (True, 503)
    reload(server, config)
    assert ok(Stream(server.client()).publish("s.a"))["seq"] == 2


def test_the_domain_shows_in_info_acks_and_advisories(start):
    client = start(config="jetstream { domain: hub }", jetstream=True).client()
    events = client.sub("$JS.EVENT.ADVISORY.>")
    handle = created(client)
    handle.publish_id("s.a", "id")
    consumer = handle.consumer()
    message = consumer.one()
    consumer.ack(message, body="-NAK")
    answers = [client.info, client.api("INFO"), handle.info(), handle.update(max_msgs=5), handle.publish("s.a")]
    answers += [handle.publish_id("s.a", "id"), *client.api("STREAM.LIST")["streams"]]
    advisories = [event.json() for event in client.drain(events)]
    assert len({advisory["type"] for advisory in advisories}) == 4
    assert {answer.get("domain") for answer in answers + advisories} == {"hub"}
    assert message.reply.startswith("$JS.ACK.S.C.1.1.1.")


def test_jsz_details_one_account_or_a_page_of_them(start, login):
    server = start(config=accounts(A="jetstream {max_file: 1MB}", B=ON, C=ON, D=""), jetstream=True, monitor=True)
    for user in "ab":
        handle = created(login(server, user))
        handle.fill("s.a", "s.b")
        for number in range(40):
            handle.consumer(f"{user}{number}", filter_subject="s.b")
    server.restart()
    page = server.monitor("/jsz?accounts=true&offset=1&limit=1")
    assert pick(page, "total", "streams", "consumers") == (3, 2, 80)
    assert [(it["name"], it.get("stream_detail")) for it in page["account_details"]] == [("B", None)]
    (account,) = server.monitor("/jsz?acc=A&consumers=true")["account_details"]
    (detail,) = account["stream_detail"]
    assert pick(account, "storage", "reserved_storage") == (detail["state"]["bytes"], 1 << 20)
    consumers = {pick(it, "name", "num_pending", "config") for it in detail["consumer_detail"]}
    assert consumers == {(f"a{number}", 1, None) for number in range(40)}
    assert server.monitor("/healthz?account=B&stream=S&consumer=b7")["status"] == "ok"


SHARING = f"""{ON}
exports: [
  {{service: "$JS.API.>", response_type: stream}}, {{service: "$JS.ACK.>"}}, {{service: "$JS.FC.>"}},
  {{service: "s.>"}}, {{stream: "out.>"}}
]"""
BORROWING = """imports: [
  {service: {account: A, subject: "$JS.API.>"}, to: "%s.API.>"}, {service: {account: A, subject: "$JS.ACK.>"}},
  {service: {account: A, subject: "$JS.FC.>"}}, {service: {account: A, subject: "s.>"}},
  {stream: {account: A, subject: "out.>"}, prefix: "%s"}
]"""


@pytest.fixture
def sharing(start, login):
    """A stream with two messages in account A, and a client of B, which imports A's API as `a.API`."""
    server = start(config=accounts(A=SHARING, B=ON + "\n" + BORROWING % ("a", "a")), jetstream=True)
    handle = created(login(server, "a"), allow_direct=True)
    handle.fill("s.a", "s.b")
    return handle, login(server, "b")


def test_an_imported_api_works_on_the_exporters_streams(sharing):
    handle, guest = sharing
    ok(guest.request("a.API.STREAM.CREATE.T", json.dumps({"name": "T"})).json())
    assert guest.request("a.API.STREAM.NAMES").json()["streams"] == ["S", "T"]
    assert (guest.api("INFO")["streams"], handle.client.api("INFO")["streams"]) == (0, 2)
    assert guest.request("a.API.DIRECT.GET.S.s.b").data == b"2"


def test_an_account_without_jetstream_may_import_anothers_api_as_its_own(start, login):
    server = start(config=accounts(A=SHARING, B=BORROWING % ("$JS", "a")), jetstream=True)
    handle = created(login(server, "b"))
    handle.fill("s.a")
    consumer = handle.consumer()
    consumer.ack(consumer.one())
    assert Consumer(login(server, "a")).position("ack_floor") == (1, 1)


def test_a_publish_through_an_import_is_acknowledged_and_stored_as_it_was_sent(sharing):
    handle, guest = sharing
    assert pick(guest.request("s.c", "3").json(), "stream", "seq") == ("S", 3)
    assert guest.request("s.c", "4", {"Color": "red"}).json()["seq"] == 4
    plain, colored = handle.consumer(filter_subject="s.c").take(2)
    assert (plain.raw_headers, colored.headers) == (b"", {"Color": "red"})


def test_a_pull_through_an_import_gets_many_messages_under_their_own_subjects(sharing):
    handle, guest = sharing
    consumer = handle.consumer()
    inbox, sid = guest.inbox()
    guest.pub("a.API.CONSUMER.MSG.NEXT.S.C", json.dumps({"batch": 4, "expires": 500 * MS}), inbox)
    messages = receive(guest, sid, 2)
    handle.fill("s.c")
    messages += receive(guest, sid, 1)
    assert [message.subject for message in messages] == ["s.a", "s.b", "s.c"]
    assert all(message.reply.startswith("$JS.ACK.S.C.") for message in messages)
    Consumer(guest).ack(*messages)
    assert (consumer.position("ack_floor"), guest.next(sid).status) == ((3, 3), (408, "Request Timeout"))


def test_a_pull_through_an_import_is_forgotten_when_its_reader_leaves(sharing):
    handle, guest = sharing
    consumer = handle.consumer(deliver_policy="new")
    inbox, sid = guest.inbox()
    guest.pub("a.API.CONSUMER.MSG.NEXT.S.C", json.dumps({"batch": 1}), inbox)
    eventually(lambda: consumer.info("num_waiting") == 1)
    guest.send(f"UNSUB {sid}\r\n")
    guest.flush()
    eventually(lambda: consumer.info("num_waiting") == 0)
    handle.fill("s.c")
    assert consumer.one().subject == "s.c"


@pytest.mark.parametrize("group", ["", "workers"])
@pytest.mark.parametrize("subscribes_first", [True, False])
def test_a_push_consumer_follows_the_interest_in_an_importing_account(sharing, group, subscribes_first):
    handle, guest = sharing
    sid = guest.sub("a.out.c", group) if subscribes_first else None
    consumer = handle.consumer(deliver_subject="out.c", deliver_group=group)
    if not sid:
        assert consumer.info("push_bound", "num_pending") == (None, 2)
        sid = guest.sub("a.out.c", group)
    messages = receive(guest, sid, 2)
    assert [message.subject for message in messages] == ["s.a", "s.b"]
    Consumer(guest).ack(*messages)
    guest.send(f"UNSUB {sid}\r\n")
    guest.flush()
    eventually(lambda: not consumer.info("push_bound"))
    handle.fill("s.c")
    assert consumer.info("num_pending", "num_ack_pending") == (1, 0)


def test_a_push_consumer_follows_an_import_that_a_reload_adds_or_removes(start, login, reload):
    apart, joined = accounts(A=SHARING, B=""), accounts(A=SHARING, B=BORROWING % ("a", "a"))
    server = start(config=apart, jetstream=True, monitor=True)
    handle, guest = created(login(server, "a")), login(server, "b")
    handle.fill("s.a")
    consumer, sid = handle.consumer(deliver_subject="out.c"), guest.sub("a.out.c")
    assert guest.drain(sid) == []
    reload(server, joined)
    assert guest.next(sid).subject == "s.a"
    reload(server, apart)
    eventually(lambda: not consumer.info("push_bound"))
    handle.fill("s.b")
    assert (consumer.info("num_pending"), guest.drain(sid)) == (1, [])


def test_an_import_of_exactly_the_deliver_subject_is_no_reader(start, login):
    importer = 'imports: [{stream: {account: A, subject: "out.c"}, to: inbound}]'
    server = start(config=accounts(A=SHARING, B=importer), jetstream=True)
    handle, guest = created(login(server, "a")), login(server, "b")
    handle.fill("s.a")
    assert handle.consumer(deliver_subject="out.c").info("push_bound", "num_pending") == (None, 1)
    assert guest.next(guest.sub("inbound")).subject == "s.a"


def test_a_push_consumer_delivers_into_an_imported_service(start, login):
    importer = ON + '\nimports: [{service: {account: B, subject: work}, to: "out.c"}]'
    server = start(config=accounts(A=importer, B="exports: [{service: work}]"), jetstream=True)
    handle, worker = created(login(server, "a")), login(server, "b")
    sid = worker.sub("work")
    handle.fill("s.a")
    handle.consumer(deliver_subject="out.c")
    assert worker.next(sid).data == b"1"


def test_flow_control_crosses_an_import(sharing):
    handle, guest = sharing
    for _ in range(40):
        ok(handle.publish("s.big", b"x" * 200_000))
    sid = guest.sub("a.out.c")
    handle.consumer(deliver_subject="out.c", ack_policy="none", flow_control=True, idle_heartbeat=60_000 * MS)
    messages, questions = 0, 0
    while messages < 42:
        message = guest.next(sid)
        if message.status:
            guest.pub(message.reply)
        messages, questions = messages + (not message.status), questions + bool(message.status)
    assert questions > 0
