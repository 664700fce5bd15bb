"""Limits that span servers, a server that has stopped reading, and what /metrics says of each link."""

import contextlib
import os
import signal

import pytest

from corelay.test_monitor import scrape, total
from topology import accepts, accounts, cluster, converse, settle, soon

PIECE_BYTES = 1 << 18


def three_servers(net, kind, config=""):
    """A server, two that are linked to it, and the name of the last in the first one's metrics."""
    if kind == "route":
        return *net.cluster("near well far", config), "far"
    if kind == "gateway":
        return *net.supercluster(config, here="near", there="well", beyond="far"), "beyond"
    hub = net.start("near", config + accepts("compression: off"))
    return hub, net.leaf("well", hub), net.leaf("far", hub), "far"


every_kind = pytest.mark.parametrize("kind", ["route", "leafnode", "gateway"])


@every_kind
def test_metrics_have_each_links_traffic_and_round_trip(net, kind):
    near, _, far, peer = three_servers(net, kind)
    here, there = near.subscriber("inward"), far.subscriber("outward")
    settle(here, there)
    settle(there, here)
    for _ in range(3):
        here.pub("outward", bytes(100_000))
        there.next()
    there.pub("inward", bytes(100_000))
    here.next()
    samples = scrape(near)
    assert total(samples, "links_open", kind=kind) >= 2
    assert total(samples, "link_sent_bytes_total") // 100_000 == 3
    assert total(samples, "link_sent_bytes_total", kind=kind, peer=peer) // 100_000 == 3
    assert total(samples, "link_received_bytes_total", kind=kind, peer=peer) // 100_000 == 1
    assert total(samples, "link_sent_messages_total", peer=peer) >= 3
    assert total(samples, "link_received_messages_total", peer=peer) >= 1
    soon(lambda: total(scrape(near), "link_round_trip_microseconds", peer=peer) > 0)


@every_kind
def test_a_frozen_server_is_cut_off_at_max_pending_while_the_others_get_everything(net, kind):
    """No deadline can end the link within the case, so a publisher that waited for it would wait for good."""
    near, well, far, peer = three_servers(net, kind, 'max_pending: 8MB\nwrite_deadline: "10m"\n')
    publisher, subscriber, piece = near.client(), well.subscriber("feed"), os.urandom(PIECE_BYTES)
    settle(publisher, subscriber, far.subscriber("feed"))
    far.send_signal(signal.SIGSTOP)
    backlogs = []
    while not total(samples := scrape(near), "links_slow_total", kind=kind):
        backlogs.append(total(samples, "link_pending_bytes", peer=peer))
        assert len(backlogs) < 100, "100 MiB have not ended the link"
        for _ in range(4):
            publisher.pub("feed", piece)
            assert subscriber.next().data == piece
    assert total(samples, "links_slow_total") == 1
    assert 1 << 20 < max(backlogs) <= 8 << 20
    far.send_signal(signal.SIGCONT)
    converse(publisher, far.client())


def test_a_frozen_server_without_traffic_is_cut_off_by_pings(net):
    near = net.start("near", cluster(extra='ping_interval: "500ms"'))
    far = net.start("far", cluster(near.route_port))
    settle(near.client(), far.client())
    far.send_signal(signal.SIGSTOP)
    soon(lambda: not near.routes())
    assert total(scrape(near), "links_stale_total", kind="route") >= 1


def test_max_connections_counts_clients_on_all_servers_and_frees_up_when_one_is_killed(net):
    a, b = net.cluster("a b", accounts("SYS", APP="limits { max_connections: 3 }"))
    a.login("app")
    b.login("app")
    b.login("app")

    def answer_to_a_login():
        client = a.client(handshake=False)
        client.connect(user="app", **{"pass": "pw"})
        client.send("PING\r\n")
        with contextlib.closing(client):
            return client.control()

    def refuses():
        soon(lambda: a.monitor("/varz")["connections"] <= 1)
        return answer_to_a_login() == b"-ERR 'maximum account active connections exceeded'"

    soon(refuses)
    b.kill()
    soon(lambda: answer_to_a_login() == b"PONG")
