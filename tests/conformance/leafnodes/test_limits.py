"""Limits and denials that a hub puts on its leaves."""

from access_helpers import users
from topology import accepts, accounts, converse, heard, linked, remote, settle, shares, solicits, turned_away, url


def test_max_leafnodes_holds_for_one_account_and_frees_up_when_a_leaf_goes(net):
    hub = net.start("hub", accounts("FREE", APP="limits { max_leafnodes: 1 }") + accepts())
    first, link = net.leaf("first", hub, login="app:pw"), net.proxy(hub.leaf_port)
    second = net.start("second", solicits(remote(url(link.port, "app:pw"))))
    turned_away(link, lambda: "second" in hub.leaf_names())
    converse(hub.login("free"), net.leaf("other", hub, login="free:pw").client())
    first.kill()
    linked(hub, second)
    converse(hub.login("app"), second.client())


def test_a_hubs_denial_of_one_queue_group_stops_only_that_group_at_the_leaf(net):
    hub = net.start("hub", users(edge='subscribe: {deny: ["foo v1"]}') + accepts())
    leaf, publisher = net.leaf("leaf", hub, login="edge:pw"), hub.login("free")
    denied = leaf.subscriber("foo", "v1")
    assert shares(publisher, leaf.subscriber("foo", "v2"), subject="foo") == [200]
    assert heard(leaf.subscriber("foo"), publisher, "foo") == ["foo"]
    assert heard(denied, publisher, "foo") == []
    settle(leaf.client(), denied)
    assert heard(denied, leaf.client(), "foo") == ["foo"]
