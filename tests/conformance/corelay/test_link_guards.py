"""What another server, or a client, cannot do by way of a link. A raw socket plays the leaf node."""

import contextlib
import json

import pytest

from access_helpers import subjects, user, users
from linux import peak_memory_mib
from topology import accepts, accounts, converse, domain, heard, received, settle, soon

ROUTED = "_GR_.aaaaaa.bbbbbb."
S2_STREAM = b"\xff\x06\x00\x00S2sTwO"


def connect_line(**options):
    return f"CONNECT {json.dumps({'name': 'raw', 'server_id': 'RAW', 'headers': True} | options)}\r\n"


def until_pong(link):
    """The lines that the server sends before it answers a PING, payloads among them."""
    link.send("PING\r\n")
    return list(iter(link.line, b"PONG"))


def raw_leaf(hub, login="", **options):
    link = hub.dial(hub.leaf_port)
    link.send(connect_line(**options, **({"user": login, "pass": "pw"} if login else {})))
    until_pong(link)
    return link


def send_and_ignore_a_close(link, data):
    with contextlib.suppress(ConnectionError):
        link.send(data)


def link_ids(node):
    return sorted(route["rid"] for route in node.routes())


@pytest.mark.parametrize(
    "frame",
    [
        "PUB a\rb 1\r\nx\r\n",
        "PUB a b\rc\rd 1\r\nx\r\n",
        "HPUB a\rb 12 12\r\nNATS/1.0\r\n\r\n\r\n",
        "HPUB a b\rc\rd 12 12\r\nNATS/1.0\r\n\r\n\r\n",
    ],
    ids=["subject", "reply", "subject_with_headers", "reply_with_headers"],
)
def test_a_carriage_return_in_a_published_subject_is_refused_and_closes_no_route(net, frame):
    a, b = net.cluster("a b")
    publisher, subscriber, routes = a.client(), b.subscriber(">"), link_ids(a)
    settle(publisher, subscriber)
    publisher.send(frame)
    assert publisher.closed()
    assert heard(subscriber, a.client(), "after") == ["after"]
    assert link_ids(a) == routes


@pytest.mark.parametrize("is_hub", [True, False])
def test_a_leaf_with_permissions_cannot_take_a_subject_from_local_subscribers(net, is_hub):
    hub = net.start("hub", users(edge='publish: "edge.>", subscribe: ["edge.>", "_GR_.>"]') + accepts())
    publisher, subscriber = hub.login("free"), hub.subscriber("*.new", user="free")
    link = raw_leaf(hub, "edge", is_hub=is_hub)
    link.send(f"LS+ _GR_.>\r\nLMSG edge.new {ROUTED}orders.new 0\r\n\r\n")
    assert subscriber.next().subject == "edge.new"
    publisher.pub("orders.new", "secret")
    publisher.flush()
    assert subjects(subscriber.take()) == ["orders.new"]
    assert b"secret" not in until_pong(link)


def test_a_subject_with_two_gateway_prefixes_from_a_leaf_is_dropped(net):
    a, b = net.cluster("a b", accepts())
    subscribers = [a.subscriber(">"), b.subscriber(">")]
    settle(a.client(), *subscribers)
    raw_leaf(a).send(f"LMSG {ROUTED}{ROUTED}orders.new 0\r\n\r\nLMSG after 0\r\n\r\n")
    assert [subscriber.next().subject for subscriber in subscribers] == ["after", "after"]


@pytest.mark.parametrize(
    "line", ["LS+ {}\r\n", "LMSG {} 0\r\n\r\n", "LMSG a {} 0\r\n\r\n"], ids=["sub", "msg", "reply"]
)
def test_a_line_of_over_32_kib_from_a_leaf_closes_only_that_leaf(net, line):
    a, b = net.cluster("a b", accepts())
    bystander, subscriber, routes = net.leaf("bystander", a), b.subscriber(">"), link_ids(a)
    (bystander_id,) = (leaf["id"] for leaf in a.leafs())
    settle(a.client(), subscriber)
    link = raw_leaf(a)
    link.send(line.format("x" * 31_000))
    until_pong(link)
    received(subscriber, a.client())
    send_and_ignore_a_close(link, line.format("x" * 33_000))
    assert link.closed()
    assert heard(subscriber, bystander.client(), "after") == ["after"]
    soon(lambda: [leaf["id"] for leaf in a.leafs()] == [bystander_id])
    assert link_ids(a) == routes


@pytest.mark.parametrize(
    "claim",
    [
        'Nats-Request-Info: {"acc":"BANK","name":"till"}',
        'nats-request-info:{"ACC":"BANK","name":"till"}',
        'Nats-Request-Info: {"name":"till"}\r\nNats-Request-Info: {"acc":"BANK"}',
    ],
    ids=["plain", "other_case", "twice"],
)
def test_a_request_from_a_leaf_names_the_links_own_account(net, claim):
    hub = net.start("hub", accounts("SHOP", "BANK") + accepts())
    responder, block = hub.subscriber("help", user="shop"), f"NATS/1.0\r\n{claim}\r\nColour: red\r\n\r\n"
    raw_leaf(hub, "shop").send(f"HMSG help inbox {len(block)} {len(block) + 2}\r\n{block}hi\r\n")
    request = responder.next()
    assert json.loads(request.headers["Nats-Request-Info"]) == {"acc": "SHOP", "name": "till"}
    assert (request.headers["Colour"], request.data) == ("red", b"hi")
    assert b"BANK" not in request.raw_headers


def test_a_leaf_that_ignores_its_permissions_is_still_held_to_them(net):
    entries = user("edge", 'publish: {deny: "x.kept"}, subscribe: {deny: "x.hidden"}') + ", " + user("free")
    hub = net.start("hub", f"authorization {{ users: [{entries}] }}\n" + accepts())
    local, link = hub.login("free", echo=False), raw_leaf(hub, "edge")
    local.sub("x.*")
    link.send("LS+ x.*\r\nLMSG x.open 0\r\n\r\n")
    assert local.next().subject == "x.open"
    local.pub("x.hidden", "secret")
    local.pub("x.open", "public")
    assert b"secret" not in list(iter(link.line, b"public"))
    link.send("LMSG x.kept 0\r\n\r\n")
    assert heard(local, hub.login("free"), "x.last") + subjects(local.drain()) == ["x.last"]


def masked_crc32c(data):
    table = list(range(256))
    for _ in range(8):
        table = [entry >> 1 ^ (0x82F63B78 if entry & 1 else 0) for entry in table]
    crc = 0xFFFFFFFF
    for byte in data:
        crc = table[crc & 0xFF ^ byte] ^ crc >> 8
    crc ^= 0xFFFFFFFF
    return ((crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF).to_bytes(4, "little")


def s2_chunk(kind, content, body):
    return bytes([kind]) + (4 + len(body)).to_bytes(3, "little") + masked_crc32c(content) + body


def s2_plain(text):
    return s2_chunk(1, text.encode(), text.encode())


def s2_bomb(kind):
    if kind == "claims_4_gib":
        return s2_chunk(0, b"", b"\xff\xff\xff\xff\x0f\x00x")
    # A length of 256 KiB, one literal byte, a copy of four bytes, and a repeat for the rest.
    size = 1 << 18
    block = b"\x80\x80\x10" + b"\x00x" + b"\x01\x01" + b"\x1d\x00" + (size - 5 - 65540).to_bytes(3, "little")
    return s2_plain("LS+ ") + s2_chunk(0, b"x" * size, block) * 8192


@pytest.mark.parametrize("logs_in", [False, True], ids=["stranger", "logged_in"])
@pytest.mark.parametrize("kind", ["claims_4_gib", "expands_to_2_gib"])
def test_a_compression_bomb_costs_that_link_only(net, kind, logs_in):
    hub = net.start("hub", accepts("compression: s2_fast\nauthorization { timeout: 60 }"))
    bystander, bomb = net.leaf("bystander", hub), s2_bomb(kind)
    (bystander_id,) = (leaf["id"] for leaf in hub.leafs())
    before, link = peak_memory_mib(hub.process.pid), hub.dial(hub.leaf_port)
    link.send(b'INFO {"server_id":"RAW","compression":"s2_fast"}\r\n' + S2_STREAM)
    if logs_in:
        subscriber = hub.subscriber("compressed")
        link.send(s2_plain(connect_line(compress_mode="s2_fast")))
        link.send(s2_plain("LMSG compressed 2\r\nhi\r\n"))
        assert subscriber.next().data == b"hi"
    send_and_ignore_a_close(link, bomb)
    assert link.closed()
    assert peak_memory_mib(hub.process.pid) - before < 32
    converse(hub.client(), bystander.client())
    assert [leaf["id"] for leaf in hub.leafs()] == [bystander_id]


def headed(verb, subject, reply, block):
    return f"{verb} {subject} {reply} {len(block)} {len(block)}\r\n{block}\r\n"


HIDDEN_TRACE = "NATS/1.0\r\nX: y\nNats-Trace-Dest: stolen\r\n\r\n"


def test_a_trace_header_that_an_import_makes_readable_starts_no_trace_on_the_next_server(net):
    shop, buyer = "exports: [{service: help}]", "imports: [{service: {account: SHOP, subject: help}}]"
    a, b = net.cluster("a b", accounts(SHOP=shop, BUYER=buyer))
    responder, client = b.subscriber("help", user="shop"), a.login("buyer")
    responder.sub("stolen")
    settle(a.login("shop"), responder)
    client.send(headed("HPUB", "help", "inbox", HIDDEN_TRACE))
    assert responder.next().subject == "help"
    assert received(responder, b.login("shop")) == []


@pytest.mark.parametrize("allowance", ["", ", allow_trace: true"])
def test_a_trace_does_not_follow_a_stream_import_over_a_link(net, allowance):
    reader = f"imports: [{{stream: {{account: NEWS, subject: news}}{allowance}}}]"
    hub = net.start("hub", accounts(NEWS="exports: [{stream: news}]", READER=reader) + accepts())
    link = raw_leaf(hub, "reader", protocol=3)
    link.send("LS+ news\r\n")
    until_pong(link)
    publisher = hub.login("news")
    publisher.send(headed("HPUB", "news", "inbox", "NATS/1.0\r\nNats-Trace-Dest: stolen\r\n\r\n"))
    lines = list(iter(link.line, b""))
    assert [line for line in lines if line.startswith(b"Nats-Trace-Dest")] == [b"Nats-Trace-Dest: trace disabled"]


def test_a_leaf_cannot_store_under_a_subject_that_it_may_not_publish(net):
    logins = users(edge='publish: "up.>"')
    hub = net.start("hub", domain("hub") + logins + accepts())
    admin = hub.login("free")
    assert "error" not in admin.api("STREAM.CREATE.S", {"name": "S", "subjects": ["up.>", "secret.>"]})
    raw_leaf(hub, "edge").send("LMSG up.x $JS.ACK.a.b.1.1.1.1.0@secret.y 0\r\n\r\n")
    stored = soon(lambda: admin.api("STREAM.MSG.GET.S", {"seq": 1}).get("message"))
    assert stored["subject"] == "up.x"
