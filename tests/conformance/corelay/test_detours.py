"""Nothing that the broker sends on a client's behalf does what that client could not do itself."""

import json

from access_helpers import accounts, imported, imports, user, users
from jetstream_helpers import Stream, ok
from wire import eventually


def login(server, name):
    return server.client(user=name, **{"pass": "pw"})


def stream_names(client):
    return client.api("STREAM.NAMES")["streams"]


def loaded(client, subject, count=1):
    """A consumer of messages that were stored under `subject`, whatever else listens there."""
    stream = Stream(client, "LOADED")
    ok(stream.create(subjects=[subject], no_ack=True, storage="memory"))
    for _ in range(count):
        client.pub(subject, "{}")
    eventually(lambda: stream.state("messages") == count)
    return stream.consumer("C")


def pull_to(client, consumer, reply):
    before = consumer.position("delivered")
    client.pub("$JS.API.CONSUMER.MSG.NEXT.LOADED.C", reply=reply)
    eventually(lambda: consumer.position("delivered") != before)


def test_a_service_sees_a_delivery_under_the_subject_that_it_exported(start):
    wanted = [imported("service", "B", "$JS.API.INFO", "to: info"), imported("service", "B", "o.new")]
    exports = 'exports: [{service: "$JS.API.INFO"}, {service: o.new}]'
    config = accounts(A="jetstream: enabled\n" + imports(*wanted), B="jetstream: enabled\n" + exports)
    server = start(config=config, jetstream=True)
    a, b = login(server, "a"), login(server, "b")
    theirs = Stream(b)
    ok(theirs.create(subjects=["o.*"], storage="memory"))
    consumer = loaded(a, "$JS.API.STREAM.DELETE.S", 2)
    watcher = b.sub("$JS.API.INFO")
    pull_to(a, consumer, "info")
    assert b.next(watcher).subject == "$JS.API.INFO"
    pull_to(a, consumer, "o.new")
    eventually(lambda: theirs.state("messages") == 1)
    assert theirs.get(1)["subject"] == "o.new"


def test_a_delivery_cannot_give_orders_to_the_system_account(start):
    server = start(jetstream=True)
    client, victim = server.client(), server.client()
    kick = f"$SYS.REQ.SERVER.{victim.info['server_id']}.KICK"
    stream = Stream(client, "LOADED")
    ok(stream.create(subjects=[kick], no_ack=True, storage="memory"))
    client.pub(kick, json.dumps({"cid": victim.info["client_id"]}))
    pull_to(client, stream.consumer("C"), "$SYS.REQ.USER.INFO")
    # Requests are answered in order.
    assert json.loads(client.request("$SYS.REQ.USER.INFO").data)["data"]["account"] == "$G"
    victim.flush()


def test_a_reply_or_deliver_subject_is_no_way_into_the_api(start):
    allowed = 'publish: ["s.x", "$JS.API.INFO", "$SYS.REQ.USER.INFO", "$JS.API.CONSUMER.>"]'
    server = start(config=users(app=allowed), jetstream=True)
    owner, app = login(server, "free"), login(server, "app")
    stream = Stream(owner)
    ok(stream.create(subjects=["s.*"], storage="memory"))
    delete = "$JS.API.STREAM.DELETE.S"
    overheard = owner.sub(delete)
    for subject in ["s.x", "$JS.API.INFO", "$SYS.REQ.USER.INFO"]:
        app.pub(subject, reply=delete)
        owner.next(overheard)
    ok(Stream(app).publish("s.x", ""))
    Stream(app).consumer("PUSH", deliver_subject=delete)
    owner.next(overheard)
    owner.next(overheard)
    owner.send(f"UNSUB {overheard}\r\n")
    assert stream_names(owner) == ["S"]


def test_an_exporter_cannot_use_its_importers_api_or_services(start):
    wanted = imports(imported("stream", "B", ">"), imported("service", "C", "ask"))
    config = accounts(A="jetstream: enabled\n" + wanted, B='exports: [{stream: ">"}]', C="exports: [{service: ask}]")
    server = start(config=config, jetstream=True)
    a, b, c = (login(server, name) for name in "abc")
    ok(Stream(a).create(subjects=["s"], storage="memory"))
    c.sub("ask")
    c.flush()
    for subject in ["$JS.API.STREAM.DELETE.S", "ask", "s"]:
        b.pub(subject, reply="back")
    b.flush()
    assert (stream_names(a), Stream(a).state("messages"), c.take()) == (["S"], 1, [])


def test_latency_reports_that_lead_to_each_others_services_come_to_an_end(start):
    def account(own, other):
        export = f"exports: [{{service: {own}, latency: {{sampling: 100, subject: l{own}}}}}]\n"
        return f"users: [{user(own)}]\n{export}" + imports(imported("service", other.upper(), other, f"to: l{own}"))

    server = start(config=accounts(A=account("a", "b"), B=account("b", "a")))
    a, b = login(server, "a"), login(server, "b")
    b.sub("lb")
    b.flush()
    a.pub("la")
    a.flush()
    assert [json.loads(msg.data)["status"] for msg in b.take()] == [400]


def test_no_account_learns_of_failed_logins_through_its_list_of_connections(start):
    server = start(config=accounts(B="") + users(), monitor=True)
    failed = server.client(handshake=False)
    failed.connect(user="b", **{"pass": "wrong"})
    assert failed.closed()
    login(server, "free").close()
    asker = login(server, "free")

    def closed_users():
        answer = asker.request("$SYS.REQ.ACCOUNT.PING.CONNZ", '{"state": 1, "auth": true}').json()
        return [conn.get("authorized_user") for conn in answer["data"]["connections"]]

    eventually(lambda: "free" in closed_users())
    assert closed_users() == ["free"]
