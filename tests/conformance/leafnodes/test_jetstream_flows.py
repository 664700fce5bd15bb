"""Buckets, consumers and copies that work across a leaf link, in both directions."""

import json
import signal

import pytest

from access_helpers import imported, imports
from jetstream_helpers import MS, SECOND, Stream, bodies, bucket, meta, ok, payload, pick, stream, until_status
from topology import accepts, accounts, domain, remote, settle, solicits, soon, unanswered, url
from wire import eventually

CATCH_UP = 90  # If its first request is lost, nats-server waits some 40 seconds before the next.


@pytest.fixture(params=["stored_at_the_hub", "stored_at_the_leaf"])
def sides(net, request):
    """The server that has the stream, and the one across the link. Each has its name as its domain."""
    hub = net.start("hub", domain("hub") + accepts())
    leaf = net.leaf("leaf", hub, domain("leaf"))
    settle(hub.client(), leaf.client())
    settle(leaf.client(), hub.client())
    return (hub, leaf) if request.param == "stored_at_the_hub" else (leaf, hub)


def api(client, home, endpoint, body=None):
    return ok(client.request(f"$JS.{home.name}.API.{endpoint}", "" if body is None else json.dumps(body)).json())


def external(home):
    return {"name": "S", "external": {"api": f"$JS.{home.name}.API"}}


def test_a_bucket_is_written_read_and_watched_through_its_domain(sides):
    home, away = sides
    bucket(home)
    client, prefix = away.client(pedantic=False), f"$JS.{home.name}.API"
    assert pick(client.request(f"{prefix}.$KV.B.colour", "red").json(), "stream", "seq") == ("KV_B", 1)
    stale = client.request(f"{prefix}.$KV.B.colour", "blue", {"Nats-Expected-Last-Subject-Sequence": "7"})
    assert stale.json()["error"]["err_code"] == 10071
    entry = client.request(f"{prefix}.DIRECT.GET.KV_B.$KV.B.colour")
    assert (entry.data, entry.headers["Nats-Subject"]) == (b"red", "$KV.B.colour")
    assert client.request(f"{prefix}.DIRECT.GET.KV_B.$KV.B.size").status[0] == 404

    inbox, sid = client.inbox()
    config = {"deliver_subject": inbox, "ack_policy": "none", "deliver_policy": "last_per_subject"}
    config["filter_subject"] = "$KV.B.>"
    api(client, home, "CONSUMER.CREATE.KV_B.W.$KV.B.>", {"stream_name": "KV_B", "config": config})
    ok(home.client().request("$KV.B.size", "large").json())
    updates = [client.next(sid), client.next(sid)]
    assert [(msg.subject, msg.data) for msg in updates] == [("$KV.B.colour", b"red"), ("$KV.B.size", b"large")]


@pytest.mark.parametrize("group", ["", "workers"], ids=["plain", "queue"])
def test_a_push_consumer_follows_the_interest_across_the_link(sides, group):
    home, away = sides
    s, client = stream(home), away.client()
    s.fill("s.a", "s.b")
    consumer = s.consumer(deliver_subject="out", deliver_group=group)
    sid = client.sub("out", group)
    first, second = client.next(sid), client.next(sid)
    assert (first.subject, second.subject) == ("s.a", "s.b")
    assert client.request(first.reply, "+ACK").status is None
    client.pub(second.reply, "-NAK")
    again = client.next(sid)
    assert (again.subject, meta(again).deliveries) == ("s.b", 2)
    assert client.request(again.reply, "+ACK").status is None
    client.close()
    soon(lambda: not consumer.info("push_bound"))
    ok(s.publish("s.c"))
    assert consumer.info("num_pending", "num_ack_pending") == (1, 0)
    assert away.subscriber("out", group).next().subject == "s.c"


def test_flow_control_and_heartbeats_cross(sides):
    home, away = sides
    s, client = stream(home), away.client()
    for _ in range(60):
        ok(s.publish("s.a", bytes(100_000)))
    inbox, sid = client.inbox()
    config = {"deliver_subject": inbox, "ack_policy": "none", "flow_control": True, "idle_heartbeat": 200 * MS}
    api(client, home, "CONSUMER.CREATE.S", {"stream_name": "S", "config": config})
    delivered, answered = [], 0
    while len(delivered) < 60:
        if (msg := client.next(sid)).status is None:
            delivered.append(meta(msg).stream_seq)
        elif msg.reply:
            client.pub(msg.reply)
            answered += 1
    assert (delivered, answered > 0) == (list(range(1, 61)), True)
    soon(lambda: client.next(sid).headers.get("Nats-Last-Stream") == "60")


def test_a_pull_gets_its_batch_and_its_status_and_ends_with_its_client(sides):
    home, away = sides
    s, client = stream(home), away.client()
    s.fill("s.a", "s.a")
    consumer, subject = s.consumer(), f"$JS.{home.name}.API.CONSUMER.MSG.NEXT.S.C"
    inbox, sid = client.inbox()
    client.pub(subject, json.dumps({"batch": 5, "expires": 500 * MS}), inbox)
    messages, status = until_status(client, sid)
    assert (bodies(messages), status.status[0], status.headers["Nats-Pending-Messages"]) == (["1", "2"], 408, "3")
    client.pub(subject, json.dumps({"batch": 1, "expires": 60 * SECOND}), inbox)
    soon(lambda: consumer.info("num_waiting") == 1)
    client.close()
    soon(lambda: consumer.info("num_waiting") == 0)
    ok(s.publish("s.a", "3"))
    assert away.client().request(subject, "1").data == b"3"


@pytest.mark.parametrize("restarts", ["origin", "copy"])
def test_a_mirror_and_a_source_resume_after_a_restart_without_gap_or_duplicate(sides, restarts):
    home, away = sides
    origin = stream(home)
    copies = [stream(away, "MIRROR", mirror=external(home)), stream(away, "SOURCED", sources=[external(home)])]
    origin.fill(*["s.before"] * 10)
    eventually(lambda: [copy.state("messages") for copy in copies] == [10, 10], CATCH_UP)
    (home if restarts == "origin" else away).restart(signal.SIGKILL)
    origin.client = home.client()
    origin.fill(*["s.after"] * 10)
    for copy in copies:
        copy.client = away.client()
    eventually(lambda: min(copy.state("messages") for copy in copies) >= 20, CATCH_UP)
    expected = [(stored["subject"], payload(stored)) for stored in origin.messages()]
    for copy in copies:
        assert [(stored["subject"], payload(stored)) for stored in copy.messages()] == expected


def test_a_leaf_reaches_the_jetstream_of_another_leaf_through_a_hub_cluster_that_has_none(net):
    h1, h2 = net.cluster("h1 h2", accepts())
    home, away = net.leaf("home", h1, domain("home")), net.leaf("away", h2, domain("away"))
    origin, client = stream(home), away.client()
    origin.consumer()
    settle(client, origin.client)
    settle(origin.client, client)
    assert client.request("s.a", "hello").json()["domain"] == "home"
    msg = client.request("$JS.home.API.CONSUMER.MSG.NEXT.S.C", "1")
    assert (msg.subject, msg.data) == ("s.a", b"hello")
    assert client.request(msg.reply, "+ACK").status is None
    mirror = stream(away, "COPY", mirror=external(home))
    eventually(lambda: mirror.state("messages") == 1, CATCH_UP)
    assert mirror.messages() == origin.messages()


def test_a_domain_reaches_only_the_streams_of_the_links_account(net):
    hub = net.start("hub", domain("hub") + accounts("SYS", A="jetstream: on", B="jetstream: on") + accepts())
    remotes = [remote(url(hub.leaf_port, f"{far}:pw"), extra=f"account: {near}") for near, far in ["Xa", "Yb"]]
    leaf = net.start("leaf", accounts("X", "Y") + solicits(*remotes))
    for near, far in ["xa", "yb"]:
        client, local = leaf.login(near), hub.login(far)
        settle(client, local)
        api(client, hub, f"STREAM.CREATE.{far}", {"name": far})
        assert api(client, hub, "STREAM.NAMES")["streams"] == local.api("STREAM.NAMES")["streams"] == [far]


def test_default_js_domain_lets_the_plain_api_of_a_leaf_without_jetstream_reach_the_hub(net):
    hub = net.start("hub", domain("hub") + accepts())
    client = net.leaf("leaf", hub, 'default_js_domain: {"$G": hub}\n').client()
    settle(client, stream(hub).client)
    assert ok(client.api("STREAM.NAMES"))["streams"] == ["S"]


def test_an_empty_default_js_domain_on_both_sides_lets_the_plain_api_cross(net):
    opening = 'default_js_domain: {"$G": ""}\n'
    hub = net.start("hub", opening + 'jetstream { store_dir: "store" }\n' + accepts())
    client = net.leaf("leaf", hub, opening).client()
    settle(client, bucket(hub).client)
    assert ok(client.api("STREAM.NAMES"))["streams"] == ["KV_B"]
    assert client.request("$KV.B.colour", "red").json()["seq"] == 1


def test_a_stream_draws_messages_over_the_link_while_it_exists_and_republishes_them_back(sides):
    home, away = sides
    s, client = stream(home, republish={"src": "s.>", "dest": "copy.>"}), away.subscriber("copy.>")
    settle(client, s.client)
    settle(s.client, client)
    assert client.request("s.a", "hello").json()["seq"] == 1
    copy = client.next()
    assert (copy.subject, copy.data, copy.headers["Nats-Sequence"]) == ("copy.a", b"hello", "1")
    ok(s.api("DELETE"))
    soon(lambda: unanswered(client, "s.a"))


def test_a_source_empties_a_work_queue_across_the_link(sides):
    home, away = sides
    origin = stream(home, retention="workqueue")
    origin.fill(*["s.a"] * 10)
    copy = stream(away, "COPY", sources=[external(home)])
    eventually(lambda: copy.state("messages") == 10, CATCH_UP)
    soon(lambda: origin.state("messages") == 0)


def test_a_leaf_pulls_from_a_stream_that_its_account_imports_at_the_hub(net):
    served = ["$JS.API.CONSUMER.MSG.NEXT.S.C", "$JS.ACK.>"]
    exports = ", ".join(f'{{service: "{subject}", response_type: stream}}' for subject in served)
    wanted = imports(imported("service", "SHOP", served[0], "to: next"), imported("service", "SHOP", served[1]))
    config = accounts(SHOP=f"jetstream: on\nexports: [{exports}]", BUYER=wanted)
    hub = net.start("hub", domain("hub") + config + accepts())
    s, client = Stream(hub.login("shop")), net.leaf("leaf", hub, login="buyer:pw").client()
    ok(s.create(subjects=["s.>"]))
    s.fill("s.a")
    consumer = s.consumer()
    settle(client, hub.login("buyer"))
    msg = client.request("next", "1")
    assert (msg.subject, msg.data) == ("s.a", b"1")
    client.pub(msg.reply, "+ACK")
    soon(lambda: consumer.position("ack_floor") == (1, 1))
