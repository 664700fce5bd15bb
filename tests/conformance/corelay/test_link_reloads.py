"""A reload applies to the leaf links that are open, which nats-server leaves as they were."""

from access_helpers import imported, imports, users
from topology import (
    accepts,
    accounts,
    arrives,
    ask,
    converse,
    heard,
    never,
    settle,
    soon,
)


def test_a_reload_that_removes_a_leafs_user_ends_that_link_only(net):
    hub = net.start("hub", users(stays=None, goes=None) + accepts())
    stays, _ = net.leaf("stays", hub, login="stays:pw"), net.leaf("goes", hub, login="goes:pw")
    (kept,) = (leaf["id"] for leaf in hub.leafs() if leaf["name"] == "stays")
    hub.reload(users(stays=None) + accepts())
    soon(lambda: hub.leaf_names() == ["stays"])
    never(lambda: "goes" in hub.leaf_names())
    converse(hub.login("free"), stays.client())
    assert [leaf["id"] for leaf in hub.leafs()] == [kept]


def test_a_reload_that_narrows_a_leafs_permissions_binds_the_link(net):
    hub = net.start("hub", users(edge=None) + accepts())
    leaf = net.leaf("leaf", hub, login="edge:pw")
    above, below = hub.subscriber("up.*", user="free"), leaf.subscriber("down.*")
    assert heard(above, leaf.client(), "up.kept") == ["up.kept"]
    hub.reload(users(edge='publish: {deny: "up.kept"}, subscribe: {deny: "down.hidden"}') + accepts())
    soon(lambda: heard(below, hub.login("free"), "down.hidden", "down.open") == ["down.open"])
    assert heard(above, leaf.client(), "up.kept", "up.open") == ["up.open"]


def test_imports_that_a_reload_adds_reach_a_connected_leaf(net):
    exports = 'exports: [{stream: "news"}, {service: "help"}]'
    hub = net.start("hub", accounts(SHOP=exports, BUYER="") + accepts())
    shop, buyer = net.leaf("shop", hub, login="shop:pw"), net.leaf("buyer", hub, login="buyer:pw")
    reader, responder, requester = buyer.subscriber("news"), shop.subscriber("help"), buyer.client()
    wanted = imports(imported("stream", "SHOP", "news"), imported("service", "SHOP", "help"))
    hub.reload(accounts(SHOP=exports, BUYER=wanted) + accepts())
    assert arrives(shop.client(), "news", reader).subject == "news"
    settle(hub.login("shop"), responder)
    settle(requester, hub.login("buyer"))
    assert ask(requester, "help", responder).subject == "help"
