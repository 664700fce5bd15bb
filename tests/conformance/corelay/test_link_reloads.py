"""A reload applies to the links that are open. nats-server fails these cases."""

from access_helpers import imported, imports, users
from topology import (
    accepts,
    accounts,
    arrives,
    ask,
    cluster,
    converse,
    heard,
    meshed,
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


def test_a_reload_narrows_and_widens_what_a_route_exports(net):
    a = net.start("a", cluster())
    b = net.start("b", cluster(a.route_port))
    meshed(a, b)
    publisher, subscriber = a.client(), b.subscriber("x.*")
    a.reload(cluster(extra='permissions { export: {deny: "x.kept"} }'))
    soon(lambda: heard(subscriber, publisher, "x.kept", "x.open") == ["x.open"])
    a.reload(cluster())
    soon(lambda: heard(subscriber, publisher, "x.kept", "x.open") == ["x.kept", "x.open"])


def test_an_account_that_a_reload_adds_one_server_at_a_time_spans_the_cluster(net):
    a, b = net.cluster("a b", accounts("OLD"))
    a.reload(accounts("OLD", "NEW") + cluster())
    early = a.subscriber("news", user="new")
    settle(b.login("old"), a.login("old"))
    b.reload(accounts("OLD", "NEW") + cluster(a.route_port))
    assert heard(early, b.login("new"), "news") == ["news"]
