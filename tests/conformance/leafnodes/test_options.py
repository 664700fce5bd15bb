"""The rarer settings of a hub and of a remote."""

from topology import (
    accepts,
    accounts,
    converse,
    heard,
    never,
    remote,
    settle,
    solicits,
    soon,
    tls,
    turned_away,
    unanswered,
    url,
)


def test_isolated_leaves_reach_the_hub_but_not_each_other(net):
    hub = net.start("hub", accepts("isolate_leafnode_interest: true"))
    one, other = net.leaf("one", hub), net.leaf("other", hub)
    subscriber, requester = other.subscriber("sideways"), one.client()
    settle(hub.client(), subscriber)
    converse(hub.client(), requester)
    soon(lambda: unanswered(requester, "sideways"))
    assert subscriber.take() == []


def test_a_hub_that_dials_its_leaves_joins_them(net):
    one, other = net.start("one", accepts()), net.start("other", accepts())
    net.start("hub", solicits(*(remote(leaf.leaf_port, extra="hub: true") for leaf in (one, other))))
    converse(one.client(), other.client())


def test_a_reload_disables_and_enables_a_remote(net):
    hub = net.start("hub", accepts())
    leaf = net.leaf("leaf", hub)
    leaf.reload(solicits(remote(hub.leaf_port, extra="disabled: true")))
    soon(lambda: not hub.leafs())
    never(hub.leafs, 1.5)
    leaf.reload(solicits(remote(hub.leaf_port)))
    converse(hub.client(), leaf.client())


def test_with_handshake_first_not_even_the_greeting_is_in_the_clear(net, authority):
    ca = authority("ca")
    hub = net.start("hub", accepts(tls(ca, "hub", "handshake_first: true")))
    link = net.proxy(hub.leaf_port)
    leaf = net.start("leaf", solicits(remote(link.port, extra=tls(ca, "leaf", "handshake_first: true"))))
    converse(hub.client(), leaf.client())
    assert b"server_id" not in link.seen


def test_a_leafs_certificate_picks_its_account(net, authority):
    ca, guard = authority("ca"), 'authorization { users: [{user: "CN=leaf", account: APP}], timeout: 10 }\n'
    hub = net.start("hub", accounts("APP") + accepts(guard + tls(ca, "hub", "verify_and_map: true")))
    converse(hub.login("app"), net.leaf("leaf", hub, extra=tls(ca, "leaf")).client())


def test_allowed_connection_types_tell_leaves_from_clients(net):
    entries = [
        f"{{user: {kind}, password: pw, allowed_connection_types: [{kind}]}}" for kind in ("STANDARD", "LEAFNODE")
    ]
    hub = net.start("hub", f"authorization {{ users: [{', '.join(entries)}] }}\n" + accepts())
    link = net.proxy(hub.leaf_port)
    net.start("stranger", solicits(remote(url(link.port, "STANDARD:pw"))))
    turned_away(link, hub.leafs)
    converse(hub.login("STANDARD"), net.leaf("leaf", hub, login="LEAFNODE:pw").client())


def test_a_hubs_mapping_draws_and_renames_a_leafs_messages(net):
    hub = net.start("hub", 'mappings { "old.*": "new.{{wildcard(1)}}" }\n' + accepts())
    assert heard(hub.subscriber("new.*"), net.leaf("leaf", hub).client(), "old.a") == ["new.a"]


def test_a_mapping_that_a_reload_adds_at_the_hub_draws_a_leafs_messages(net):
    hub = net.start("hub", accepts())
    publisher, subscriber = net.leaf("leaf", hub).client(), hub.subscriber("new")
    hub.reload("mappings { old: new }\n" + accepts())
    assert heard(subscriber, publisher, "old") == ["new"]
