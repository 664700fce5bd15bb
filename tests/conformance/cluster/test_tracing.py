"""Message traces that cross routes, leaf links and gateways, and what a service is told of a leaf node's requests."""

import json

import pytest

from topology import accepts, accounts, received, settle, soon

CLIENT, ROUTE, GATEWAY, LEAF = 0, 1, 2, 4
TRACED = {"Nats-Trace-Dest": "reports"}
DRY_RUN = TRACED | {"Nats-Trace-Only": "true"}
SAMPLED = {"traceparent": "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"}
TRACED_SERVICE = accounts(
    A="imports: [{service: {account: B, subject: ask}}]", B="exports: [{service: ask, allow_trace: true}]"
)


@pytest.fixture(params=["", "near", "far"], ids=["alike", "peer_first", "peer_second"])
def peers(request):
    """Which of the two servers is a nats-server."""
    return request.param


def pair(net, link, peers, config="", login="", remote=""):
    """The servers `near` and `far`. With a leaf link, `far` is the hub."""
    if link == ROUTE:
        return net.cluster("near far", config, peers=peers)
    if link == GATEWAY:
        return net.supercluster(config, peers=peers, east="near", west="far")
    far = net.start("far", config + accepts(), peer=peers == "far")
    return net.leaf("near", far, config, remote, login, peer=peers == "near"), far


def reports(reader, count):
    """That many reports, by the names of their servers."""
    found = [reader.next().json() for _ in range(count)]
    return {report["server"]["name"]: report for report in found}


def events(report, kind):
    return [event for event in report["events"] if event["type"] == kind]


def ways(report, kind):
    return [(event["kind"], event.get("name"), event.get("hop")) for event in events(report, kind)]


def hop_of(report):
    return report["request"]["header"].get("Nats-Trace-Hop")


@pytest.mark.parametrize("link", [ROUTE, GATEWAY, LEAF])
def test_each_server_reports_and_a_dry_run_reaches_nobody(net, link, peers):
    near, far = pair(net, link, peers)
    publisher, reader = near.client(), near.subscriber("reports")
    subscriber, member = far.subscriber("news.*"), far.subscriber("news.a", "q")
    settle(publisher, subscriber, member)
    settle(subscriber, reader)
    for headers, hops_delivered in [(DRY_RUN, []), (TRACED, ["1"])]:
        publisher.pub("news.a", "hello", headers=headers)
        first, second = map(reports(reader, 2).get, ["near", "far"])
        assert (first["hops"], hop_of(first), ways(first, "eg")) == (1, None, [(link, "far", "1")])
        assert events(first, "eg")[0].keys() == {"type", "ts", "kind", "cid", "name", "hop"}
        assert (second.get("hops"), hop_of(second), ways(second, "in")) == (None, ["1"], [(link, "near", None)])
        assert [(event["acc"], event["subj"]) for event in events(second, "in")] == [("$G", "news.a")]
        egresses = [(event["kind"], event["sub"], event.get("queue")) for event in events(second, "eg")]
        assert egresses == [(CLIENT, "news.*", None), (CLIENT, "news.a", "q")]
        assert second["server"].get("cluster") == {ROUTE: "C", GATEWAY: "west", LEAF: None}[link]
        for client in (subscriber, member):
            assert [msg.headers["Nats-Trace-Hop"] for msg in received(client, publisher)] == hops_delivered


def test_hops_name_each_branch_of_the_tree(net):
    a, b, c = net.cluster("a b c", accepts())
    edge = net.leaf("edge", b)
    publisher, reader = a.client(), a.subscriber("reports")
    subscribers = [node.subscriber("news") for node in (c, edge)]
    settle(publisher, *subscribers)
    for node in (b, c, edge):
        settle(node.client(), reader)
    publisher.pub("news", headers=TRACED | {"Nats-Trace-Hop": "9"})
    found = reports(reader, 4)
    hops = {name: hop for _, name, hop in ways(found["a"], "eg")}
    assert (found["a"]["hops"], sorted(hops), sorted(hops.values())) == (2, ["b", "c"], ["1", "2"])
    assert ways(found["b"], "eg") == [(LEAF, "edge", hops["b"] + ".1")]
    assert [hop_of(found[name]) for name in ("b", "c", "edge")] == [[hops["b"]], [hops["c"]], [hops["b"] + ".1"]]


def test_only_the_first_server_draws_the_sample(net, peers):
    near, far = pair(net, ROUTE, peers, accounts(A="msg_trace: {dest: reports, sampling: 50}"))
    publisher, reader, subscriber = near.login("a"), near.subscriber("reports", user="a"), far.login("a")
    subscriber.sub("news")
    settle(publisher, subscriber)
    settle(subscriber, reader)
    for _ in range(60):
        publisher.pub("news", headers=SAMPLED)
    messages = received(subscriber, publisher)
    traced = [msg for msg in messages if msg.headers.get("Nats-Trace-Dest") != "trace disabled"]
    assert len(messages) == 60 and 0 < len(traced) < 60
    names = [reader.next().json()["server"]["name"] for _ in traced * 2]
    assert (names.count("near"), names.count("far")) == (len(traced), len(traced))
    assert received(reader, subscriber) == []


@pytest.mark.parametrize("headers", [TRACED, DRY_RUN], ids=["delivered", "dry_run"])
def test_reports_come_back_through_a_service_import(net, peers, headers):
    near, far = pair(net, ROUTE, peers, TRACED_SERVICE)
    requester, reader = near.login("a"), near.subscriber("reports", user="a")
    service, bystander = far.subscriber("ask", user="b"), far.subscriber("reports", user="b")
    in_exporter = near.login("b")
    settle(in_exporter, service)
    settle(service, in_exporter)
    requester.pub("ask", reply="answer", headers=headers)
    found = reports(reader, 2)
    assert [event["acc"] for event in events(found["near"], "si")] == ["B"]
    assert ways(found["near"], "eg") == [(ROUTE, "far", "1")]
    assert [event["acc"] for event in events(found["far"], "in")] == ["B"]
    assert len(received(service, in_exporter)) == (headers is TRACED)
    assert received(bystander, in_exporter) == []


def test_a_mapping_behind_a_leaf_link_is_reported(net):
    hub = net.start("hub", accepts() + "mappings: {old: new}\n")
    edge = net.leaf("edge", hub)
    publisher, reader, subscriber = edge.client(), edge.subscriber("reports"), hub.subscriber("new")
    settle(publisher, subscriber)
    settle(subscriber, reader)
    publisher.pub("old", headers=DRY_RUN)
    report = reports(reader, 2)["hub"]
    assert [event.get("subj") or event.get("to") or event["sub"] for event in report["events"]] == ["old", "new", "new"]


def test_a_link_that_may_not_carry_the_message_says_so(net, peers):
    near, far = pair(net, LEAF, peers, remote="deny_exports: [news.secret]")
    publisher, reader, subscriber = near.client(), near.subscriber("reports"), far.subscriber("news.*")
    settle(publisher, subscriber)
    publisher.pub("news.secret", headers=TRACED)
    (egress,) = events(reports(reader, 1)["near"], "eg")
    assert egress["kind"] == LEAF and egress["error"].startswith("Not delivered because")
    assert received(subscriber, publisher) == []


def test_a_destination_that_a_route_may_not_import_costs_the_message(net):
    near, far = net.cluster("near far", extra="permissions: {import: {deny: [reports]}}")
    publisher, subscriber, bystander = near.client(), far.subscriber("news"), far.subscriber("reports")
    settle(publisher, subscriber)
    publisher.pub("news", "traced", headers=TRACED)
    publisher.pub("news", "plain")
    assert [msg.data for msg in received(subscriber, publisher)] == [b"plain"]
    assert received(bystander, publisher) == []


def test_an_origin_account_turns_tracing_off(net):
    near, far = net.cluster("near far")
    publisher, reader, subscriber = near.client(), near.subscriber("reports"), far.subscriber("news")
    settle(publisher, subscriber)
    for headers in (DRY_RUN, TRACED):
        publisher.pub("news", headers=headers | {"Nats-Trace-Origin-Account": "$G"})
    assert [msg.headers["Nats-Trace-Dest"] for msg in received(subscriber, publisher)] == ["trace disabled"]
    assert received(reader, subscriber) == []


def test_a_server_that_cannot_trace_gets_no_dry_run(net):
    hub = net.start("hub", accepts("compression: off"))
    old = hub.dial(hub.leaf_port)
    old.send('CONNECT {"name":"old","server_id":"OLD","headers":true,"verbose":false}\r\nLS+ news\r\n')
    publisher, reader = hub.client(), hub.subscriber("reports")

    def errors(payload, headers):
        publisher.pub("news", payload, headers=headers)
        return [event["error"] for event in events(reports(reader, 1)["hub"], "eg")]

    assert soon(lambda: errors("dry", DRY_RUN)) == ["Not delivered because remote does not support message tracing"]
    assert errors("real", TRACED)[0].startswith("Message delivered but remote does not support message tracing")
    assert next(line for line in iter(old.line, None) if line.strip() in (b"dry", b"real")).strip() == b"real"


def test_a_service_is_told_of_the_leaf_node_that_asks(net, peers):
    config = accounts(A="imports: [{service: {account: B, subject: ask}, share: true}]", B="exports: [{service: ask}]")
    far = net.start("far", config + accepts(), peer=peers == "far")
    near = net.leaf("near", far, login="a:pw", peer=peers == "near")
    requester, service, neighbour = near.client(), far.subscriber("ask", user="b"), far.subscriber("plain", user="a")
    settle(requester, neighbour)
    claim = {"Nats-Request-Info": '{"acc":"B","name":"mine"}'}
    for subject in ("ask", "plain"):
        requester.pub(subject, reply="answer", headers=claim)
    told = json.loads(service.next().headers["Nats-Request-Info"])
    expected = {"acc": "A", "kind": "Leafnode", "server": "near", "name": "near", "user": "a", "client_type": None}
    assert {key: told.get(key) for key in expected} == expected
    assert json.loads(neighbour.next().headers["Nats-Request-Info"]) == {"acc": "A", "name": "mine"}


def test_a_service_is_told_the_requesters_cluster(net):
    config = accounts(A="imports: [{service: {account: B, subject: ask}, share: true}]", B="exports: [{service: ask}]")
    near, _ = pair(net, GATEWAY, "", config)
    service = near.subscriber("ask", user="b")
    near.login("a").pub("ask", reply="answer")
    told = json.loads(service.next().headers["Nats-Request-Info"])
    assert (told["server"], told["cluster"], told["alts"]) == ("near", "east", ["west"])
