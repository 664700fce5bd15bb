"""Limits on what one connection may use."""

import socket
import time

from wire import eventually

TOO_MANY_CONNECTIONS = b"-ERR 'maximum connections exceeded'"


def admitted(server):
    """A new client, or None if the server is full."""
    try:
        return server.client()
    except (AssertionError, EOFError, ConnectionError):
        return None


def stuck_subscriber(server, subject):
    """A subscriber whose socket holds little, so that what it leaves unread waits in the server."""
    client = server.client()
    client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    client.sub(subject)
    return client


def unheard(client, subject):
    """Whether a request on `subject` finds no subscriber."""
    inbox, sid = client.inbox()
    client.pub(subject, reply=inbox)
    return any(msg.sid == sid and msg.status == (503, "") for msg in client.take())


def test_max_payload_is_advertised_and_counts_headers(start):
    client = start(config="max_payload: 100").client()
    assert client.info["max_payload"] == 100
    client.pub("a", "x" * 88, headers={})
    client.flush()
    client.pub("a", "x" * 89, headers={})
    assert client.last_words() == [b"-ERR 'Maximum Payload Violation'"]


def test_max_payload_can_be_raised(start):
    server = start(config="max_payload: 8MB")
    publisher, subscriber = server.client(), server.client()
    subscriber.sub("a")
    body = bytes(range(256)) * 32768
    publisher.pub("a", body)
    assert subscriber.next().data == body


def test_max_control_line_can_be_raised_and_still_binds(start):
    client = start(config="max_control_line: 10000").client()
    sid = client.sub("a" * 9000)
    client.pub("a" * 9000, "x")
    assert client.next(sid).data == b"x"
    client.pub("a" * 10001)
    assert client.last_words() == [b"-ERR 'maximum control line exceeded'"]


def test_max_control_line_binds_connect_too(start):
    client = start(config="max_control_line: 200").client(handshake=False)
    client.connect(name="n" * 200)
    assert client.last_words() == [b"-ERR 'maximum control line exceeded'"]


def test_a_connection_over_the_maximum_is_greeted_then_refused_until_a_slot_frees(start):
    server = start(config="max_connections: 6")
    # The harness's start-up probe holds a slot until the server sees it close.
    clients = [eventually(lambda: admitted(server)) for _ in range(6)]
    for _ in range(4):
        assert server.client(handshake=False).last_words() == [TOO_MANY_CONNECTIONS]
    clients.pop().close()
    clients.append(eventually(lambda: admitted(server)))
    assert server.client(handshake=False).last_words() == [TOO_MANY_CONNECTIONS]
    for client in clients:
        client.flush()


def test_max_subscriptions_is_per_connection_and_not_fatal(start):
    server = start(config="max_subscriptions: 2")
    client, other = server.client(), server.client()
    other.sub("x")
    other.sub("y")
    client.send("SUB a 1\r\nSUB b 2\r\nSUB c 3\r\nUNSUB 1\r\nSUB d 4\r\n")
    assert client.control() == b"-ERR 'maximum subscriptions exceeded'"
    client.flush()
    for subject in "abcd":
        other.pub(subject)
    other.flush()
    assert [msg.subject for msg in client.take()] == ["b", "d"]


def test_a_subscription_that_reached_its_maximum_no_longer_counts(start):
    server = start(config="max_subscriptions: 1")
    client, publisher = server.client(), server.client()
    client.send("SUB a 1\r\nUNSUB 1 1\r\n")
    client.flush()
    publisher.pub("a")
    publisher.flush()
    assert len(client.take()) == 1
    client.sub("b")
    publisher.pub("b")
    assert client.next().subject == "b"


def test_max_subscription_tokens_binds_subscriptions_but_not_publishes(start):
    client = start(config="max_subscription_tokens: 3").client()
    client.sub("a.b.>", sid="1")
    client.send("SUB a.b.c.d 2\r\n")
    assert client.control() == b"-ERR 'Permissions Violation for Subscription to \"a.b.c.d\", too many tokens'"
    client.pub("a.b.c.d")
    assert [msg.sid for msg in client.take()] == ["1"]


def test_a_subscriber_is_cut_off_at_max_pending_and_the_others_lose_nothing(start):
    server = start(config='max_payload: 64KB\nmax_pending: 1MB\nwrite_deadline: "60s"')
    stuck, healthy, publisher = stuck_subscriber(server, "feed.*"), server.client(), server.client()
    healthy.sub("feed.all")
    for number in range(256):
        body = bytes([number]) * 65536
        publisher.pub("feed.all", body)
        assert healthy.next().data == body
    eventually(lambda: "Slow Consumer" in server.log)
    assert stuck.closed()
    eventually(lambda: unheard(publisher, "feed.stuck"))


def test_a_subscriber_is_cut_off_at_write_deadline_though_below_max_pending(start):
    server = start(config='write_deadline: "300ms"')
    stuck, publisher = stuck_subscriber(server, "feed"), server.client()
    for _ in range(256):
        publisher.pub("feed", bytes(65536))
    eventually(lambda: unheard(publisher, "feed"), 15)
    assert stuck.closed()
    eventually(lambda: "Slow Consumer" in server.log)


def test_a_subscriber_that_rests_within_both_limits_loses_nothing(server):
    resting, publisher = stuck_subscriber(server, "feed"), server.client()
    for number in range(256):
        publisher.pub("feed", bytes([number]) * 65536)
    publisher.flush()
    time.sleep(0.3)
    for number in range(256):
        assert resting.next().data == bytes([number]) * 65536


def test_a_subscriber_that_stops_reading_does_not_hold_up_the_others(server):
    frozen, healthy, publisher = stuck_subscriber(server, "feed"), server.client(), server.client()
    healthy.sub("feed")
    # 80 MiB in all: more than the 64 MiB that may wait for one connection.
    for number in range(320):
        body = bytes([number % 256]) * 32768
        for _ in range(8):
            publisher.pub("feed", body)
        assert all(healthy.next().data == body for _ in range(8))
    publisher.flush()
    assert frozen.closed()


def test_subscriptions_come_and_go_beside_many_others(server):
    client, bystander = server.client(), server.client()
    for base in range(0, 20_000, 2000):
        bystander.send("".join(f"SUB user.idle{n}.in {n}\r\n" for n in range(base, base + 2000)))
        bystander.flush()
    step = "SUB user.{0}.* {0}\r\nPUB user.{0}.in 0\r\n\r\nPUB user.no{0}.in 0\r\n\r\nUNSUB {0}\r\n"
    for base in range(0, 5000, 500):
        batch = [str(n) for n in range(base, base + 500)]
        client.send("".join(map(step.format, batch)))
        assert [msg.sid for msg in client.take()] == batch
    client.pub("user.idle19999.in")
    client.flush()
    assert [msg.sid for msg in bystander.take()] == ["19999"]


def test_a_client_is_stale_after_ping_max_unanswered_pings_and_one_that_answers_stays(start):
    server = start(config='ping_interval: "400ms"\nping_max: 3')
    silent, polite = server.client(protocol=0), server.client(protocol=0)
    for _ in range(5):
        assert polite.line() == b"PING"
        polite.send("PONG\r\n")
    polite.flush()
    assert [silent.line() for _ in range(4)] == [b"PING"] * 3 + [b"-ERR 'Stale Connection'"]
    assert silent.closed()


def test_a_connection_that_never_speaks_is_closed(start):
    mute = start(config='ping_interval: "200ms"\nping_max: 1').client(handshake=False)
    assert mute.closed()


def test_no_header_support_is_advertised_and_enforced(start):
    server = start(config="no_header_support: true")
    client = server.client(no_responders=False)
    assert not client.info.get("headers")
    client.pub("a", "x", headers={"K": "v"})
    assert client.last_words() == []
    hopeful = server.client(handshake=False)
    hopeful.connect(headers=True, no_responders=True)
    assert hopeful.last_words() == [b"-ERR 'no responders requires headers support'"]
