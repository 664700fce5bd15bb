"""Permissions, mappings, reloads and the system account's services, when the two ends are on different servers."""

import json

from access_helpers import imported, imports, no_publish, users
from topology import accounts, ask, cluster, heard, settle, soon


def test_allow_responses_lets_a_service_answer_a_remote_request_once(net):
    a, b = net.cluster("a b", users(service='allow_responses: true, publish: "probe.*"'))
    requester, responder = a.login("free"), b.subscriber("help", user="service")
    settle(requester, responder)
    request = ask(requester, "help", responder)
    responder.pub(request.reply, "again")
    assert no_publish(request.reply)[0].encode() in responder.control()


def test_a_mapping_for_one_cluster_holds_only_there(net):
    config = 'mappings { order: [{dest: "to.east", weight: 100%, cluster: east}, {dest: "to.any", weight: 100%}] }\n'
    east, west = net.supercluster(config, east="e", west="w")
    subscriber = west.subscriber("to.*")
    assert heard(subscriber, east.client(), "order") == ["to.east"]
    assert heard(subscriber, west.client(), "order") == ["to.any"]


def test_the_latency_of_a_service_on_another_server_is_reported(net):
    exports = 'exports: [{service: help, latency: {sampling: 100, subject: "latency"}}]'
    a, b = net.cluster("a b", accounts("SYS", SHOP=exports, BUYER=imports(imported("service", "SHOP", "help"))))
    responder, watcher = b.login("shop"), a.subscriber("latency", user="shop")
    responder.sub("help")
    settle(watcher, responder)
    settle(responder, watcher)
    ask(a.login("buyer"), "help", responder)
    report = watcher.next().json()
    assert (report["status"], report["requestor"]["acc"], report["responder"]["acc"]) == (200, "BUYER", "SHOP")
    assert watcher.drain() == []


def test_an_ordinary_user_lists_its_accounts_connections_on_all_servers(net):
    a, b = net.cluster("a b", accounts("SYS", "APP", "OTHER"))
    client = a.login("app", name="near")
    b.login("app", name="far")
    b.login("other", name="stranger")

    def names():
        inbox, sid = client.inbox()
        client.pub("$SYS.REQ.ACCOUNT.PING.CONNZ", reply=inbox)
        return sorted(it["name"] for msg in client.drain(sid, 0.4) for it in msg.json()["data"]["connections"])

    soon(lambda: names() == ["far", "near"])


def test_a_client_of_another_server_can_be_kicked(net):
    a, b = net.cluster("a b", accounts("SYS", "APP"))
    admin, victim = a.login("sys"), b.login("app")
    settle(admin, b.login("sys"))
    answer = admin.request(f"$SYS.REQ.SERVER.{b.id}.KICK", json.dumps({"cid": victim.info["client_id"]})).json()
    assert "error" not in answer
    assert victim.closed()


def test_a_reload_pins_an_account_and_changes_the_pool_without_losing_interest(net):
    a, b = net.cluster("a b", accounts("APP", "OTHER"))
    subscribers = {user: b.subscriber("news", user=user) for user in ("app", "other")}
    changed = "pool_size: 2\naccounts: [APP]"
    a.reload(accounts("APP", "OTHER") + cluster(extra=changed))
    b.reload(accounts("APP", "OTHER") + cluster(a.route_port, extra=changed))
    soon(lambda: sorted(route.get("account", "") for route in a.routes()) == ["", "", "$SYS", "APP"])
    for user, subscriber in subscribers.items():
        assert heard(subscriber, a.login(user), "news") == ["news"]
