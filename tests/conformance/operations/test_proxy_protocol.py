"""The PROXY protocol on the client port."""

import socket
import struct

import pytest

SIGNATURE = b"\r\n\r\n\0\r\nQUIT\n"


def binary(command, family, body):
    return SIGNATURE + struct.pack("!BBH", command, family, len(body)) + body


def addresses(family, source, destination):
    return socket.inet_pton(family, source) + socket.inet_pton(family, destination) + struct.pack("!HH", 5555, 4222)


@pytest.fixture
def server(start):
    return start(config="proxy_protocol: true", monitor=True)


def test_a_header_of_either_version_gives_the_address_and_none_is_needed(server):
    headers = {
        b"PROXY TCP4 192.0.2.7 192.0.2.1 5555 4222\r\n": "192.0.2.7",
        b"PROXY TCP6 2001:db8::7 2001:db8::1 5555 4222\r\n": "2001:db8::7",
        binary(0x21, 0x11, addresses(socket.AF_INET, "192.0.2.8", "192.0.2.1") + b"\x04\0\1x"): "192.0.2.8",
        binary(0x21, 0x21, addresses(socket.AF_INET6, "2001:db8::8", "2001:db8::1")): "2001:db8::8",
        b"PROXY UNKNOWN\r\n": "127.0.0.1",
        binary(0x20, 0, b"ignored"): "127.0.0.1",
        b"": "127.0.0.1",
    }
    for header, address in headers.items():
        client = server.client(handshake=False)
        assert "client_ip" not in client.info
        client.send(header + b'CONNECT {"verbose":false}\r\n')
        client.flush()
        (conn,) = server.monitor(f"/connz?cid={client.info['client_id']}")["connections"]
        assert (conn["ip"], conn["port"] == 5555) == (address, address != "127.0.0.1")


def test_a_malformed_header_ends_the_connection(server):
    for header in [
        b"PROXY TCP4 192.0.2.7 192.0.2.1 5555\r\n",
        b"PROXY TCP4 2001:db8::7 192.0.2.1 5555 4222\r\n",
        b"PROXY TCP4 192.0.2.7 192.0.2.1 65536 4222\r\n",
        b"PROXY " + b"x" * 200,
        binary(0x31, 0x11, bytes(12)),
        binary(0x21, 0x12, bytes(12)),
        binary(0x21, 0x11, bytes(11)),
    ]:
        client = server.client(handshake=False)
        client.send(header + b"PING\r\n")
        assert client.last_words() == [], header


def test_without_the_setting_a_header_is_no_operation(start):
    client = start().client(handshake=False)
    client.send(b"PROXY TCP4 192.0.2.7 192.0.2.1 5555 4222\r\n")
    assert client.last_words() == [b"-ERR 'Unknown Protocol Operation'"]
