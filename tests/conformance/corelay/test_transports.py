"""Limits and flow control through TLS and WebSocket, certificate files, and the Unix socket."""

import os
import signal
import socket
import ssl
import subprocess
import tempfile
import threading
import time
import zlib
from contextlib import suppress
from pathlib import Path

import pytest

from linux import peak_memory_mib
from operations.conftest import Authority, WebListener, WebSocket, greeted
from operations.test_tls_settings import REFUSED, pin
from wire import HOST, TIMEOUT, eventually


@pytest.fixture
def ca(tmp_path):
    return Authority(tmp_path / "ca")


@pytest.fixture
def web():
    return WebListener()


@pytest.fixture(params=["tls", "ws", "wss"])
def linked(request, start, ca, web):
    """`linked(config)` gives a broker, and a client of it that comes through a transport. Others may be plain."""

    def linked(config):
        if request.param == "tls":
            server = start(config=ca.block() + "allow_non_tls: true\n" + config)
            client = ca.upgrade(server)
            client.connect()
            return server, client
        is_secure = request.param == "wss"
        server = start(config=(web.block(ca.block()) if is_secure else web.block()) + config)
        return server, web.client(server, wrap=ca.wrap if is_secure else lambda sock: sock)

    return linked


@pytest.fixture
def socket_path():
    """A socket's path must be short."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "nats.sock"


def local_client(server, path):
    sock = socket.socket(socket.AF_UNIX)
    sock.settimeout(TIMEOUT)
    eventually(lambda: sock.connect_ex(str(path)) == 0)
    return greeted(server, sock)


def flood(publisher, count, size=60_000):
    for number in range(count):
        publisher.pub("a", str(number).encode().ljust(size))
    publisher.flush()


def test_a_backlog_arrives_whole_and_in_order_even_at_a_shutdown(linked):
    server, subscriber = linked("")
    subscriber.sub("a")
    flood(server.client(), 150)
    server.send_signal(signal.SIGTERM)
    assert [int(subscriber.next().data) for _ in range(150)] == list(range(150))
    assert subscriber.closed()


@pytest.mark.parametrize(
    "config, cause", [("max_pending: 2MB", "MaxPending"), ('write_deadline: "300ms"', "WriteDeadline")]
)
def test_a_subscriber_that_stops_reading_is_cut_off(linked, config, cause):
    server, subscriber = linked(config)
    subscriber.sub("a")
    flood(server.client(), 400)
    eventually(lambda: f"Slow Consumer Detected: {cause}" in server.log)


@pytest.mark.parametrize("policy, stays", [("retry", True), ("close", False)])
def test_write_timeout_says_whether_a_reader_that_lags_stays(start, policy, stays):
    server = start(config=f'write_deadline: "1s"\nwrite_timeout: {policy}')
    subscriber = server.client()
    subscriber.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 128 << 10)
    subscriber.sub("a")
    publishing = threading.Thread(target=flood, args=(server.client(), 400))
    publishing.start()
    for _ in range(24):
        subscriber.next()
        time.sleep(0.1)
    publishing.join()
    assert ("Slow Consumer Detected" not in server.log) == stays
    eventually(lambda: "Slow Consumer Detected" in server.log)


def test_write_timeout_close_cuts_off_a_reader_that_lags_behind_a_transport(linked):
    # Each wrapped batch leaves well within the deadline, but the backlog does not.
    server, subscriber = linked('write_deadline: "1s"\nwrite_timeout: close')
    subscriber.sub("a")
    publishing = threading.Thread(target=flood, args=(server.client(), 900))
    publishing.start()
    with suppress(*REFUSED):
        for _ in range(500):
            subscriber.next()
            time.sleep(0.008)
    publishing.join()
    eventually(lambda: "Slow Consumer Detected: WriteDeadline" in server.log)


def reload_with(server, config, outcome="Reloaded server configuration"):
    (server.folder / "server.conf").write_text(config)
    server.send_signal(signal.SIGHUP)
    eventually(lambda: outcome in server.log)


def test_a_websocket_that_holds_back_its_request_is_judged_by_the_pins_of_a_reload(start, ca, web):
    ann, bob = ca.issue("ann"), ca.issue("bob")
    server = start(config=web.block(ca.block(f'verify: true\npinned_certs: ["{pin(ann)}", "{pin(bob)}"]')))
    web.client(server, wrap=lambda sock: ca.wrap(sock, ann))
    stays, goes = (ca.wrap(socket.create_connection((HOST, web.port), TIMEOUT), who) for who in [ann, bob])
    time.sleep(0.2)
    reload_with(server, web.block(ca.block(f'verify: true\npinned_certs: ["{pin(ann)}"]')))
    greeted(server, WebSocket(stays, {})).flush()
    with goes, pytest.raises(REFUSED):
        greeted(server, WebSocket(goes, {})).flush()


def test_a_client_that_was_greeted_before_a_reload_turned_on_verify_needs_a_certificate(start, ca):
    server = start(config=ca.block())
    client = server.client(handshake=False)
    reload_with(server, ca.block("verify: true"))
    with pytest.raises(REFUSED):
        client.sock = ca.wrap(client.sock)
        client.flush()


def test_a_reload_cannot_turn_a_secure_websocket_port_into_plaintext(start, ca, web):
    server = start(config=web.block("no_tls: true\n" + ca.block()))
    reload_with(server, web.block(), "websocket tls")
    web.client(server, wrap=ca.wrap)
    assert web.open().status == 400


def test_what_is_compressed_together_with_a_login_is_carried_out_after_it(start, web):
    server = start(config=web.block("no_tls: true\ncompression: true") + "authorization { token: t }")
    subscriber = server.client(auth_token="t")
    subscriber.sub("a")
    link, compressor = web.open({"Sec-WebSocket-Extensions": "permessage-deflate"}), zlib.compressobj(wbits=-15)
    lines = b'CONNECT {"auth_token":"t","name":"%s"}\r\nPUB a 500000\r\n%s\r\n'
    data = compressor.compress(lines % (os.urandom(1500).hex().encode(), bytes(500_000)))
    link.send_frame(0x42, (data + compressor.flush(zlib.Z_SYNC_FLUSH))[:-4])
    assert subscriber.next().data == bytes(500_000)


def test_a_small_read_that_inflates_enormously_is_taken_in_slices(start, web):
    server = start(config=web.block("no_tls: true\ncompression: true"))
    link = web.open({"Sec-WebSocket-Extensions": "permessage-deflate"})
    compressor = zlib.compressobj(wbits=-15)
    data = compressor.compress(b"PUB a 1048576\r\n" + bytes(1 << 20) + b"\r\n") + compressor.flush(zlib.Z_SYNC_FLUSH)
    frame = b"\xc2\xfe" + (len(data) - 4).to_bytes(2, "big") + bytes(4) + data[:-4]
    link.frame()
    link.sendall(b'CONNECT {"verbose":false}\r\n')
    before = peak_memory_mib(server.process.pid)
    link.sock.sendall(frame * 48)
    link.sendall(b"PING\r\n")
    link.settimeout(30)
    while (data := link.frame()[1]) == b"PING\r\n":
        pass
    assert data.endswith(b"PONG\r\n")
    assert peak_memory_mib(server.process.pid) - before < 16


def test_a_client_that_breaks_a_rule_always_gets_the_close_frame(start, web):
    start(config=web.block())
    for frames, reason in [(b"\x82\0", b"mask bit missing"), (b"\x82\x83\0\0\0\0?\r\n", b"Protocol Violation")]:
        link = web.open()
        link.sock.sendall(frames)
        while (frame := link.frame())[0] != 8:
            pass
        assert frame[1] == (1002).to_bytes(2, "big") + reason


def test_a_websocket_request_may_have_60_kb_of_cookies(start, web):
    start(config=web.block())
    assert web.open({"Cookie": "; ".join(f"c{n}={'x' * 4000}" for n in range(15))}).status == 101


def test_openings_that_are_too_long_end_at_once(start, ca, web):
    server = start(config=ca.block() + web.block())
    assert web.open({"Cookie": "x" * 70_000}).status == 431
    client = server.client(handshake=False)
    with suppress(ConnectionError):
        client.send(b"\x16\x03\x01\x00\x04\x01\x00\xff\xff" + (b"\x16\x03\x01\x00\x01\0" * 20_000))
    assert client.closed()
    eventually(lambda: "the handshake is too long" in server.log)


def test_pem_files_read_the_same_with_a_byte_order_mark_and_crlf(start, ca):
    config = ca.block("verify: true")
    identity, context = ca.issue("ann"), ssl.create_default_context(cafile=ca.file)
    context.load_cert_chain(*identity)
    for path in [ca.file, ca.folder / "server.pem", ca.folder / "server.key"]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b" \r\n"))
    client = start(config=config).client(handshake=False)
    client.sock = context.wrap_socket(client.sock, server_hostname=HOST)
    client.flush()


def test_a_file_that_cannot_be_used_is_named_with_the_cause(ca, failed_start, tmp_path):
    config, key = tmp_path / "server.conf", ca.folder / "server.key"
    config.write_text(ca.block())
    good = key.read_text()
    for content, cause in [
        (ca.issue("other")[1].read_bytes(), "does not match"),
        (good.replace("PRIVATE", "ENCRYPTED PRIVATE").encode(), "is encrypted"),
        (good.encode("utf-16"), "UTF-16"),
        (ca.file.read_bytes(), "holds no private key"),
    ]:
        key.write_bytes(content)
        for flags in [[], ["-t"]]:
            status, lines = failed_start("-c", str(config), *flags)
            assert status == 1 and any(str(key) in line and cause in line for line in lines), lines


def test_certificates_of_version_1_and_sec1_keys_work_on_both_sides(start, ca, tmp_path):
    def openssl(command):
        subprocess.run(["openssl", *command.split()], cwd=tmp_path, check=True, capture_output=True)

    for name in ["root", "impostor", "leaf"]:
        openssl(f"ecparam -name prime256v1 -genkey -out {name}.key")
    openssl("req -new -key leaf.key -subj /CN=leaf -out leaf.csr")
    for name in ["root", "impostor"]:
        openssl(f"req -x509 -key {name}.key -subj /CN=root -out {name}.pem")
        openssl(f"x509 -req -in leaf.csr -CA {name}.pem -CAkey {name}.key -set_serial 1 -out by-{name}.pem")
    files = {"cert_file": "by-root.pem", "key_file": "leaf.key", "ca_file": "root.pem"}
    settings = ", ".join(f'{key}: "{tmp_path / name}"' for key, name in files.items())
    server = start(config=f"tls {{ {settings}, verify: true, timeout: 10 }}")

    def visit(certificate):
        context = ssl.create_default_context(cafile=tmp_path / "root.pem")
        context.check_hostname, context.verify_flags = False, ssl.VERIFY_DEFAULT
        context.load_cert_chain(tmp_path / certificate, tmp_path / "leaf.key")
        client = server.client(handshake=False)
        client.sock = context.wrap_socket(client.sock)
        client.flush()

    visit("by-root.pem")
    with pytest.raises((ssl.SSLError, EOFError, ConnectionError)):
        visit("by-impostor.pem")


def test_a_unix_socket_is_another_way_in_and_its_file_goes_with_the_broker(start, socket_path, failed_start):
    server = start(config=f'corelay {{ unix_socket: "{socket_path}" }}')
    local = local_client(server, socket_path)
    local.connect()
    local.sub("a")
    server.client().pub("a", "hello")
    assert local.next().data == b"hello"
    status, lines = failed_start("-c", str(server.folder / "server.conf"))
    assert status == 1 and any("in use" in line for line in lines)
    server.restart(signal.SIGKILL)
    local_client(server, socket_path).flush()
    server.stop()
    assert not os.path.lexists(socket_path)
    socket_path.write_text("precious")
    assert failed_start("-c", str(server.folder / "server.conf"))[0] == 1
    assert socket_path.read_text() == "precious"


def test_a_client_that_can_no_longer_be_written_to_has_its_input_carried_out_and_is_closed(start, socket_path):
    server = start(config=f'corelay {{ unix_socket: "{socket_path}" }}')
    local, reader = local_client(server, socket_path), server.client()
    local.connect()
    sid = reader.sub("a")
    reader.flush()
    local.sock.shutdown(socket.SHUT_RD)
    local.send("PING\r\nPUB a 4\r\nlast\r\n")
    assert reader.next(sid).data == b"last"
    with pytest.raises(BrokenPipeError):
        eventually(lambda: local.send("PONG\r\n"))


@pytest.mark.parametrize("verify", [False, True])
def test_a_unix_socket_needs_tls_only_where_certificates_say_who_may_come_in(start, ca, socket_path, verify):
    server = start(config=ca.block(f"verify: {verify}") + f'corelay {{ unix_socket: "{socket_path}" }}')
    plain, secure = local_client(server, socket_path), local_client(server, socket_path)
    secure.sock = ca.wrap(secure.sock, ca.issue("ann"))
    secure.flush()
    plain.send("PING\r\n")
    assert plain.last_words() == [] if verify else plain.control() == b"PONG"
