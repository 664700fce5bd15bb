"""What each key of a `websocket` block means, and how a WebSocket ends."""

import os
import socket
import time
import zlib

import pytest

from wire import HOST, TIMEOUT

CONTINUATION, BINARY, CLOSE = 0, 2, 8
FINAL, COMPRESSED = 0x80, 0x40
DEFLATE = {"Sec-WebSocket-Extensions": "permessage-deflate; client_max_window_bits"}
BROWSER = {"User-Agent": "Mozilla/5.0 (X11; Linux x86_64) Chrome/120 Safari/537.36"}
FLUSH_MARK = b"\0\0\xff\xff"


def deflate(data):
    compressor = zlib.compressobj(wbits=-15)
    return (compressor.compress(data) + compressor.flush(zlib.Z_SYNC_FLUSH)).removesuffix(FLUSH_MARK)


def message(link):
    """The bytes of the next message, whether it was compressed, and the length of its longest frame."""
    parts, flags = [], []
    while not flags or not flags[-1] & FINAL:
        first = link._read(1)
        link.unread = first + link.unread
        flags.append(first[0])
        parts.append(link.frame()[1])
    data, is_compressed = b"".join(parts), bool(flags[0] & COMPRESSED)
    if is_compressed:
        data = zlib.decompressobj(wbits=-15).decompress(data + FLUSH_MARK)
    return data, is_compressed, max(map(len, parts))


def close_frame(link):
    """The code and reason, or None if the connection ends without them."""
    try:
        while (frame := link.frame())[0] != CLOSE:
            pass
    except (EOFError, ConnectionResetError):
        return None
    return int.from_bytes(frame[1][:2], "big"), frame[1][2:].decode()


def status_of(web, request):
    web.open().close()
    with socket.create_connection((HOST, web.port), TIMEOUT) as sock:
        sock.sendall(request)
        return int(sock.recv(4096).split()[1])


def test_requests_that_are_no_upgrade_get_http_errors(start, web):
    start(config=web.block())
    assert status_of(web, b"POST / HTTP/1.1\r\nHost: a\r\n\r\n") == 405
    assert status_of(web, b"GET / HTTP/1.1\r\nHost: a\r\n\r\n") == 400
    assert status_of(web, b"GET /mqtt HTTP/1.1\r\nHost: a\r\n\r\n") == 404
    assert status_of(web, b"CONNECT {}\r\nPING\r\n") == 400
    for wrong in [{"Host": None}, {"Connection": "close"}, {"Sec-WebSocket-Key": "c2hvcnQ="}]:
        assert web.open(wrong).status == 400, wrong
    assert web.open({"Sec-WebSocket-Version": "8"}).headers["sec-websocket-version"] == "13"


def test_same_origin_compares_scheme_host_and_port(start, web):
    start(config=web.block("no_tls: true\nsame_origin: true"))
    own = f"{HOST}:{web.port}"
    for origin, status in [(None, 101), (f"http://{own}", 101), (f"https://{own}", 403), (f"http://{HOST}", 403)]:
        assert web.open({"Origin": origin}).status == status, origin
    assert web.open({"Origin": "http://App.example.com:80", "Host": "app.example.com"}).status == 101


def test_allowed_origins_lists_whole_origins(start, web):
    start(config=web.block('no_tls: true\nallowed_origins: ["https://a.example.com", "http://b.example.com:8080"]'))
    for origin in [None, "https://A.example.com", "https://a.example.com:443", "http://b.example.com:8080"]:
        assert web.open({"Origin": origin}).status == 101, origin
    for origin in ["http://a.example.com", "https://a.example.com.evil.test", "http://b.example.com", "null"]:
        assert web.open({"Origin": origin}).status == 403, origin


def test_info_names_the_listener_and_the_response_has_the_extra_headers(start, web):
    server = start(config=web.block('no_tls: true\nheaders { "X-Team": "blue" }'))
    client = web.client(server)
    assert (client.info["port"], client.sock.headers["x-team"]) == (web.port, "blue")
    assert "sec-websocket-extensions" not in web.open(DEFLATE).headers


def test_tls_on_the_websocket_port_is_separate_from_the_client_port(start, web, ca):
    server = start(config=web.block(ca.block("verify_and_map: true")) + 'authorization { users: [{user: "CN=ann"}] }')
    client = web.client(server, wrap=lambda sock: ca.wrap(sock, ca.issue("ann", "CN=ann")))
    assert client.info["tls_required"] is True and not server.client(handshake=False).info.get("tls_required")
    client.sub("a")
    client.pub("a", body := os.urandom(100_000))
    assert client.next().data == body
    assert client.request("$SYS.REQ.USER.INFO").json()["data"]["user"] == "CN=ann"
    with socket.create_connection((HOST, web.port), TIMEOUT) as sock:
        sock.sendall(b"GET / HTTP/1.1\r\n\r\n")
        assert sock.recv(4096).startswith(b"HTTP/1.0 400 ")


def test_cookies_stand_in_for_what_connect_leaves_out(start, web, admits):
    names = 'no_tls: true\nuser_cookie: "u"\npass_cookie: "p"\ntoken_cookie: "t"'
    server = start(config=web.block(names) + "authorization { users: [{user: ann, password: pw}] }")

    def visitor(cookie):
        return web.client(server, handshake=False, headers={"Cookie": cookie})

    assert admits(visitor('x=1; u=ann; p="pw"'))
    assert admits(visitor("u=ann; p=wrong"), password="pw")
    assert not admits(visitor("u=ann; p=pw"), password="wrong")
    assert not admits(visitor("U=ann; p=pw"))
    server.stop()
    server = start(config=web.block(names + "\nauthorization { token: secret }"))
    assert admits(visitor("t=secret")) and not admits(visitor("t=other"))


def test_a_request_that_never_ends_is_dropped_and_the_ping_interval_is_its_own(start, web):
    server = start(config=web.block('no_tls: true\nhandshake_timeout: "1s"\nping_interval: "200ms"'))
    client = web.client(server)
    began = time.monotonic()
    with socket.create_connection((HOST, web.port), TIMEOUT) as sock:
        sock.sendall(b"GET / HTTP/1.1\r\nHost: a\r\n")
        assert b"101" not in sock.recv(4096)
    assert time.monotonic() - began > 0.9
    assert client.closed() and b"Stale Connection" in client.buffer


@pytest.mark.parametrize("agent", [{}, BROWSER], ids=["program", "browser"])
@pytest.mark.parametrize("offer", [{}, DEFLATE], ids=["plain", "deflate"])
def test_large_messages_are_compressed_if_agreed_and_cut_small_for_browsers(start, web, agent, offer):
    start(config=web.block("no_tls: true\ncompression: true"))
    link = web.open(agent | offer)
    assert ("permessage-deflate" in link.headers.get("sec-websocket-extensions", "")) == bool(offer)
    message(link)
    body = os.urandom(50_000).hex().encode()
    data = b'CONNECT {"verbose":false}\r\nSUB a 1\r\nPUB a 100000\r\n' + body + b"\r\n"
    data = deflate(data) if offer else data
    link.send_frame(BINARY | (COMPRESSED if offer else 0), data[:1000], final=False)
    link.send_frame(CONTINUATION, data[1000:])
    expected, parts = b"MSG a 1 100000\r\n" + body + b"\r\n", []
    while sum(len(part[0]) for part in parts) < len(expected):
        parts.append(message(link))
    assert b"".join(part[0] for part in parts) == expected
    assert any(part[1] for part in parts) == bool(offer)
    assert (max(part[2] for part in parts) <= 4096) == bool(agent)


def test_a_compressed_message_may_not_grow_far_beyond_the_largest_payload(start, web):
    server = start(config=web.block("no_tls: true\ncompression: true") + "max_payload: 10000")
    link = web.open(DEFLATE)
    link.send_frame(BINARY | COMPRESSED, deflate(b'CONNECT {"verbose":false}\r\n' + b"PUB a 0\r\n\r\n" * 100_000))
    assert close_frame(link) in (None, (1009, "Maximum Message Payload Exceeded"))
    server.client()


def test_a_client_that_asks_for_it_need_not_mask(start, web):
    server = start(config=web.block())
    client = web.client(server, handshake=False, headers={"Nats-No-Masking": "true"})
    assert client.sock.headers["nats-no-masking"] == "true"
    client.sock.sock.sendall(b"\x82\x06PING\r\n")
    assert client.control() == b"PONG"


def test_frames_that_break_the_rules_end_the_connection(start, web):
    """nats-server may hang up before its close frame has left."""
    start(config=web.block())
    mask = bytes(4)
    for frames in [
        b"\x82\x00",
        b"\xa2\x80" + mask,
        b"\xc2\x80" + mask,
        b"\x83\x80" + mask,
        b"\x80\x80" + mask,
        b"\x09\x80" + mask,
        b"\x89\xfe\x00\x7e" + mask,
        b"\x02\x81" + mask + b"P\x82\x80" + mask,
        b"\x82\xff" + b"\x80" + bytes(7) + mask,
        b"\x88\x81" + mask + b"x",
        b"\x88\x82" + mask + (1005).to_bytes(2, "big"),
    ]:
        link = web.open()
        link.sock.sendall(frames)
        assert (close_frame(link) or [1002])[0] == 1002, frames


def test_the_close_frame_says_why(start, web):
    server = start(config=web.block() + "max_payload: 100\nauthorization { token: t }")
    for text, expected in [
        (b"CONNECT {}\r\n", (1008, "Authentication Failure")),
        (b'CONNECT {"auth_token":"t"}\r\nPUB a 101\r\n', (1009, "Maximum Message Payload Exceeded")),
    ]:
        link = web.open()
        link.sendall(text)
        assert close_frame(link) == expected
    for reason, expected in [(b"bye", (4000, "bye")), (b"\xff", (1007, "invalid utf8 body in close frame"))]:
        link = web.open()
        link.send_frame(CLOSE, (4000).to_bytes(2, "big") + reason)
        assert close_frame(link) == expected
    link = web.client(server, auth_token="t").sock
    server.stop()
    assert close_frame(link) == (1001, "Server Shutdown")


def test_a_client_beyond_max_connections_is_told_over_its_websocket(start, web):
    server = start(config=web.block() + "max_connections: 1")
    web.open().close()
    time.sleep(0.2)
    server.client()
    assert web.client(server, handshake=False).last_words() == [b"-ERR 'maximum connections exceeded'"]
