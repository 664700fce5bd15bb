"""Hostile input costs the sender its connection at most: never the process, and never unbounded memory."""

import random
import socket
from contextlib import suppress

import pytest

from linux import peak_memory_mib

GROWTH_MIB_MAX = 32


def pour(client, chunk, mib):
    """Sends `chunk` over and over without reading. Returns whether the server took all `mib` of it."""
    try:
        for _ in range((mib << 20) // len(chunk)):
            client.send(chunk)
    except (ConnectionError, TimeoutError):
        return False
    return True


@pytest.mark.parametrize("opening", ["PUB ", "HPUB ", "SUB ", "UNSUB ", "CONNECT {", "INFO {", "-ERR "])
def test_endless_arguments_end_the_connection(server, relays, opening):
    client = server.client()
    client.send(opening)
    assert not pour(client, b"a" * 65536, 64)
    assert relays(server, 4)


@pytest.mark.parametrize(("opening", "filler"), [("PING", b"a"), ("+OK", b"a"), ("PUB", b" "), ("SUB a", b"\r")])
def test_an_endless_line_of_ignorable_bytes_is_not_kept(server, relays, opening, filler):
    client = server.client()
    before = peak_memory_mib(server.process.pid)
    client.send(opening)
    pour(client, filler * 65536, 2 * GROWTH_MIB_MAX)
    assert relays(server, 4)
    assert peak_memory_mib(server.process.pid) - before < GROWTH_MIB_MAX


@pytest.mark.parametrize("line", [b"PING\r\n", b"UNSUB 1\r\n", b"SUB . 1\r\n"], ids=["pong", "ok", "err"])
def test_answers_to_a_client_that_never_reads_do_not_pile_up(start, relays, line):
    server = start(config="max_payload: 64KB\nmax_pending: 1MB")
    client = server.client(handshake=False)
    client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    before = peak_memory_mib(server.process.pid)
    pour(client, line * 8192, 3 * GROWTH_MIB_MAX)
    assert relays(server, 4)
    assert peak_memory_mib(server.process.pid) - before < GROWTH_MIB_MAX


def test_subjects_of_fifty_thousand_tokens_are_matched_and_removed(start, relays):
    server = start(config="max_control_line: 200000")
    subscriber, publisher, depth = server.client(), server.client(), 50_000
    filters = ["a." * depth + "z", "*." * depth + "z", "a.*." * (depth // 2) + ">", "a." * depth + "y"]
    for sid, subject in enumerate(filters):
        subscriber.sub(subject, sid=str(sid))
    publisher.pub(filters[0])
    publisher.flush()
    assert sorted(msg.sid for msg in subscriber.take()) == ["0", "1", "2"]
    subscriber.send("UNSUB 1\r\n")
    subscriber.flush()
    subscriber.close()
    assert relays(server)
    assert server.stop() == 0


def test_subscriptions_that_branch_at_every_token_are_matched_and_removed(server, relays):
    subscriber, publisher, depth = server.client(), server.client(), 1000
    for level in range(depth):
        subscriber.send(f"SUB {'a.' * level}> {level}\r\n")
        if level % 100 == 99:
            subscriber.flush()
    publisher.pub("a." * depth + "z")
    publisher.flush()
    assert sorted(int(msg.sid) for msg in subscriber.take()) == list(range(depth))
    subscriber.close()
    assert relays(server)
    assert server.stop() == 0


def test_deeply_nested_json_in_connect_is_survived(start, relays):
    server = start(config="max_control_line: 500000")
    client = server.client(handshake=False)
    client.send('CONNECT {"later":' + "[" * 400_000 + "\r\n")
    assert client.last_words() == []
    assert relays(server)


def test_mangled_conversations_cost_only_their_own_connections(server, relays):
    conversation = (
        b'CONNECT {"headers":true,"no_responders":true}\r\nSUB a.* q 1\r\nSUB a.> 2\r\nUNSUB 2 2\r\n'
        b"PUB a.b a.c 2\r\nhi\r\nHPUB a.b 12 14\r\nNATS/1.0\r\n\r\nhi\r\nPING\r\nPUB b a.c 0\r\n\r\nUNSUB 1\r\n"
    )
    splices = [b"", b" ", b"\t", b"\r", b"\n", b"\0", b"\xff", b".", b"*", b">", b"-", b"0", b"9" * 20, b'"']
    bystander, chance = server.client(), random.Random(1)
    for _ in range(300):
        mangled = bytearray(conversation)
        for _ in range(chance.randint(1, 3)):
            at = chance.randrange(len(mangled))
            mangled[at : at + chance.randint(0, 3)] = chance.choice(splices)
        client = server.client(handshake=False)
        client.send(bytes(mangled))
        with suppress(OSError):  # The server may have hung up first.
            client.sock.shutdown(socket.SHUT_WR)
        assert client.closed(), mangled
        client.close()
    bystander.flush()
    assert relays(server)
