"""What an operator does to a hub while leaves are connected."""

import signal

from topology import (
    accepts,
    accounts,
    converse,
    heard,
    linked,
    remote,
    roll_call,
    settle,
    solicits,
    soon,
    turned_away,
    url,
)


def test_a_leaf_logs_in_with_the_servers_token(net):
    hub = net.start("hub", "authorization { token: secret }\n" + accepts())
    link = net.proxy(hub.leaf_port)
    net.start("stranger", solicits(remote(url(link.port, "wrong"))))
    turned_away(link, hub.leafs)
    converse(hub.client(auth_token="secret"), net.leaf("leaf", hub, login="secret").client())


def test_a_leaf_moves_on_when_its_hub_ends_as_a_lame_duck(net):
    h1, h2 = net.cluster("h1 h2", 'lame_duck_grace_period: "500ms"\nlame_duck_duration: "30s"\n' + accepts())
    leaf = net.leaf("leaf", h1)
    subscriber = leaf.subscriber("news")
    settle(h2.client(), subscriber)
    assert h1.stop(signal.SIGUSR2) == 0
    linked(h2, leaf)
    assert heard(subscriber, h2.client(), "news") == ["news"]


def test_a_leaf_that_shares_the_system_account_answers_its_pings(net):
    hub = net.start("hub", accounts("SYS", "APP") + accepts())
    net.leaf("leaf", hub, accounts("SYS"), extra="account: SYS", login="sys:pw")
    net.leaf("apart", hub, login="app:pw")
    admin = hub.login("sys")
    soon(lambda: roll_call(admin) == ["hub", "leaf"])


def test_the_system_account_hears_of_a_leaf_that_leaves(net):
    hub = net.start("hub", accounts("SYS", "APP") + accepts())
    admin = hub.subscriber("$SYS.ACCOUNT.APP.DISCONNECT", user="sys")
    net.leaf("leaf", hub, login="app:pw").kill()
    client = admin.next().json()["client"]
    assert (client["kind"], client["acc"], client["name"]) == ("Leafnode", "APP", "leaf")
