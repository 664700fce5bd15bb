"""Live tcpdump captures of official clients, against corelay and nats-server, list exactly what was sent.

scripts/test-capture runs these. Each capture is on loopback, of the port of a broker that the test started.
"""

import asyncio
import json
import os
import shlex
import shutil
import signal
import ssl
import subprocess
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import nats
import pytest

from wire import HOST, eventually

CORELAY = os.environ["SERVER_BIN"]
NODE_PACKAGES = Path(__file__).parents[1] / "clients" / "node"
PATIENCE_SECONDS = 60
PASSWORD = "correct-horse"
LOGIN = ("--user", "ann", "--pass", PASSWORD)
COMPARED = ("op", "subject", "subscription.group", "subscription.max_msgs", "header.status", "header.value", "payload")
# Several segments long, and made of what looks like protocol.
LARGE = "PUB fake 2\r\nhi\r\n" * 20_000


@pytest.fixture(params=["corelay", "nats-server"])
def broker(request, start, monkeypatch):
    if request.param == "nats-server":
        monkeypatch.setenv("SERVER_BIN", os.environ.get("NATS_SERVER") or pytest.skip("NATS_SERVER names no binary"))
    return start


@contextmanager
def ended(process):
    with process:
        try:
            yield process
        finally:
            process.kill()


class Listing:
    def __init__(self, folder):
        self.output, self.warnings = folder / "output", folder / "warnings"

    def items(self):
        return [json.loads(line) for line in self.output.read_text().split("\n")[:-1]]

    def wait_for_greeting(self, port):
        eventually(lambda: any(item["tcp.dstport"] == port for item in self.items()), PATIENCE_SECONDS)


@contextmanager
def captured(server, folder):
    """Pipes tcpdump into the dissector, which is told no port, while the body makes one connection."""
    if not shutil.which("tcpdump"):
        pytest.skip("tcpdump is not installed")
    listing = Listing(folder)
    command = ["tcpdump", "-i", "lo", "-Z", "root", "-B", "32768", "--immediate-mode", "-U", "-w", "-"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with ended(subprocess.Popen([*command, f"tcp port {server.port}"], **pipes)) as tcpdump:
        if b"listening on" not in (said := tcpdump.stderr.readline()):
            assert b"permi" in said.lower(), said
            pytest.skip(f"capturing is not permitted: {said.decode().strip()}")
        with listing.output.open("w") as output, listing.warnings.open("w") as warnings:
            streams = {"stdin": tcpdump.stdout, "stdout": output, "stderr": warnings}
            with ended(subprocess.Popen([CORELAY, "dissect", "--json", "-"], **streams)) as dissector:
                yield listing
                # Once a later connection's greeting is listed, so is all before it, with the pipe still open.
                listing.wait_for_greeting(server.client(handshake=False).sock.getsockname()[1])
                tcpdump.send_signal(signal.SIGINT)
                assert b"\n0 packets dropped by kernel" in tcpdump.stderr.read()
                assert dissector.wait(PATIENCE_SECONDS) == 0


def sent_by(listing, side):
    """The operations on the one connection whose client spoke, but for those that come at any time."""
    assert listing.warnings.read_text() == "" and PASSWORD not in listing.output.read_text()
    (stream,) = {item["tcp.stream"] for item in listing.items() if item["nats.direction"] == "client->server"}
    items = [item for item in listing.items() if item["tcp.stream"] == stream]
    counts = Counter((item["nats.op"], item["nats.direction"]) for item in items)
    assert items[0]["nats.op"] == "INFO" and counts["PING", "client->server"] == counts["PONG", "server->client"] > 0
    ours = [
        it for it in items if it["nats.direction"].startswith(side) and it["nats.op"] not in ("INFO", "PING", "PONG")
    ]
    return [essence(item) for item in ours]


def essence(item):
    values = [item[key] for field in COMPARED if (key := f"nats.{field}") in item]
    return tuple("inbox" if str(value).startswith("_INBOX.") else value for value in values)


def assert_lists_the_exchange(listing, language):
    """What `exchange.js` and `exchange` below both do."""
    messages = [("PUB", "orders.eu", "hello"), ("HPUB", "orders.us", ["burger"], ""), ("PUB", "orders.big", LARGE)]
    assert sent_by(listing, "client") == [
        ("CONNECT",),
        ("SUB", "orders.*", "workers"),
        ("UNSUB", 100),
        *messages,
        ("SUB", "inbox"),
        ("PUB", "nobody", "?"),
    ]
    delivered = [(operation.replace("PUB", "MSG"), *rest) for operation, *rest in messages]
    *deliveries, answer = sent_by(listing, "server")
    assert deliveries == delivered and answer[:3] == ("HMSG", "inbox", 503)
    (connect,) = [item for item in listing.items() if "nats.connect" in item]
    assert (connect["nats.connect.lang"], connect["nats.connect.user"]) == (language, "ann")
    (reply,) = [item for item in listing.items() if "nats.response.latency" in item]
    (request,) = [item for item in listing.items() if item.get("nats.reply_to") == reply["nats.subject"]]
    assert reply["nats.request.in"] == request["frame.number"] and 0 < reply["nats.response.latency"] < PATIENCE_SECONDS


async def exchange(port):
    client = await nats.connect(f"nats://{HOST}:{port}", user="ann", password=PASSWORD)
    subscription = await client.subscribe("orders.*", queue="workers")
    await subscription.unsubscribe(limit=100)
    await client.publish("orders.eu", b"hello")
    await client.publish("orders.us", headers={"LUNCH": "burger"})
    await client.publish("orders.big", LARGE.encode())
    for _ in range(3):
        await subscription.next_msg(PATIENCE_SECONDS)
    with pytest.raises(nats.errors.NoRespondersError):
        await client.request("nobody", b"?", PATIENCE_SECONDS)
    await client.close()


def test_nats_py(broker, tmp_path):
    server = broker(*LOGIN)
    with captured(server, tmp_path) as listing:
        asyncio.run(exchange(server.port))
    assert_lists_the_exchange(listing, "python3")


def test_nats_js(broker, tmp_path):
    if not (NODE_PACKAGES / "node_modules").is_dir():
        pytest.skip("nats.js is not installed; scripts/test-clients installs it")
    server = broker(*LOGIN)
    with captured(server, tmp_path) as listing:
        command = ["node", NODE_PACKAGES / "exchange.js", f"{HOST}:{server.port}", PASSWORD]
        subprocess.run(command, input=LARGE.encode(), check=True, timeout=PATIENCE_SECONDS)
    assert_lists_the_exchange(listing, "nats.js")


def test_nats_go_through_the_nats_command(broker, tmp_path):
    program = os.environ.get("NATS_CLI") or pytest.skip("NATS_CLI names no binary")
    server = broker(*LOGIN)
    with captured(server, tmp_path) as listing:
        login = ["--no-context", "--server", f"{HOST}:{server.port}", "--user", "ann", "--password", PASSWORD]
        publish = ["pub", "menu", "dish {{Count}}", "--count", "3", "--header", "LUNCH:burger"]
        subprocess.run([program, *login, *publish], stdin=subprocess.DEVNULL, check=True, timeout=PATIENCE_SECONDS)
    assert sent_by(listing, "client") == [("CONNECT",)] + [("HPUB", "menu", ["burger"], f"dish {n}") for n in (1, 2, 3)]
    assert sent_by(listing, "server") == []


def test_a_typed_session_with_acknowledgements_and_an_error(broker, tmp_path):
    server = broker()
    with captured(server, tmp_path) as listing:
        client = server.client(handshake=False)
        for byte in b'connect {"verbose":true}\r\nsub\ta  1\r\nping\r\n':
            client.send(bytes([byte]))
        assert [client.control() for _ in range(3)] == [b"+OK", b"+OK", b"PONG"]
        client.send("sub a..b 2\r\n")
        assert client.control().startswith(b"-ERR")
    assert sent_by(listing, "client") == [("CONNECT",), ("SUB", "a"), ("SUB", "a..b")]
    assert sent_by(listing, "server") == [("+OK",), ("+OK",), ("-ERR",)]


def test_tls_is_named_and_skipped(broker, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = shlex.split("openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=localhost")
    subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
    server = broker(config=f'tls {{ cert_file: "{certificate}", key_file: "{key}" }}')
    with captured(server, tmp_path) as listing:
        client = server.client(handshake=False)
        client.sock = ssl.create_default_context(cafile=certificate).wrap_socket(
            client.sock, server_hostname="localhost"
        )
        client.connect()
        client.flush()
    assert {item["nats.op"] for item in listing.items()} == {"INFO"}
    (warning,) = listing.warnings.read_text().splitlines()
    assert "encrypted" in warning
