"""Imports and queue groups over routes, gateways and leaf links at once."""

import pytest

from access_helpers import imported, imports
from topology import accepts, accounts, arrives, ask, settle, shares, soon, unanswered

EXPORTS = 'exports: [{stream: "news.>"}, {service: "help.*"}, {service: "feed", response_type: stream}]'
IMPORTS = imports(
    imported("stream", "SHOP", "news.>", "prefix: shop"),
    imported("service", "SHOP", "help.*", 'to: "ask.*"'),
    imported("service", "SHOP", "feed"),
)


@pytest.fixture
def estate(net):
    """`estate(user)` is a client in that account on each of e1, e2, w1, a leaf of e2 and a leaf of w1, by name."""
    nodes = net.supercluster(accounts("SYS", SHOP=EXPORTS, BUYER=IMPORTS) + accepts(), east="e1 e2", west="w1")

    def clients(user):
        leaves = {f"{hub.name}_leaf": net.leaf(f"{hub.name}_{user}", hub, login=f"{user}:pw") for hub in nodes[1:]}
        return {node.name: node.login(user) for node in nodes} | {name: it.client() for name, it in leaves.items()}

    return clients


def subjects_until(client, sid, last):
    return list(iter(lambda: client.next(sid).subject, last))


@pytest.mark.parametrize("group", ["", "own"], ids=["plain", "queue"])
def test_an_imported_stream_reaches_every_place_once_from_every_place(estate, group):
    shops, buyers = estate("shop"), estate("buyer")
    sids = {place: buyer.sub("shop.news.*", group and place) for place, buyer in buyers.items()}
    for origin, shop in shops.items():
        for place, buyer in buyers.items():
            arrives(shop, f"news.{origin}.{place}", buyer, buyer.sub(f"shop.news.{origin}.{place}"))
        shop.pub(f"news.{origin}")
        shop.pub("news.end")
        got = {place: subjects_until(buyer, sids[place], "shop.news.end") for place, buyer in buyers.items()}
        assert got == {place: [f"shop.news.{origin}"] for place in buyers}


@pytest.mark.parametrize("group", ["", "desk"], ids=["plain", "queue"])
def test_an_imported_service_is_answered_between_any_two_places(estate, group):
    shops, buyers = estate("shop"), estate("buyer")
    for hub in ("e2", "w1"):
        settle(buyers[f"{hub}_leaf"], buyers[hub])
    for place, shop in shops.items():
        shop.sub(f"help.{place}", group)
        for server in ("e1", "e2", "w1"):
            settle(shops[server], shop)
        for origin, buyer in buyers.items():
            request = ask(buyer, f"ask.{place}", shop)
            assert request.subject == f"help.{place}", origin
    assert [shop.take() for shop in shops.values()] == [[]] * len(shops)
    for place in ("e1", "w1"):
        soon(lambda place=place: unanswered(buyers[place], "ask.nobody"))


def test_a_streamed_response_comes_whole_from_the_far_leaf(estate):
    shops, buyers = estate("shop"), estate("buyer")
    responder = shops["w1_leaf"]
    responder.sub("feed")
    settle(shops["e2"], responder)
    requester = buyers["e2_leaf"]
    inbox, sid = requester.inbox()
    settle(requester, buyers["e2"])
    requester.pub("feed", reply=inbox)
    reply = responder.next().reply
    for number in range(20):
        responder.pub(reply, str(number))
    assert [int(requester.next(sid).data) for _ in range(20)] == list(range(20))


def test_a_queue_group_has_one_taker_wherever_its_members_are(estate):
    clients = estate("shop")
    for places in [("e2_leaf", "w1_leaf"), ("e1", "e2_leaf"), ("e2_leaf", "w1")]:
        subject, members = "-".join(places), [clients[place] for place in places]
        for member in members:
            member.sub(subject, "q")
        for origin, publisher in clients.items():
            assert sum(shares(publisher, *members, subject=subject, count=10)) == 10, origin
