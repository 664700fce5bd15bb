"""OCSP, for the server's certificate and its clients', against a responder on loopback."""

import base64
import os
import ssl
import subprocess
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from ipaddress import ip_address
from urllib.parse import unquote

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509 import ocsp

from wire import HOST, free_port

GOOD, REVOKED, UNKNOWN = ocsp.OCSPCertStatus.GOOD, ocsp.OCSPCertStatus.REVOKED, ocsp.OCSPCertStatus.UNKNOWN
MUST_STAPLE = x509.TLSFeature([x509.TLSFeatureType.status_request])


def load(path):
    return x509.load_pem_x509_certificate(path.read_bytes())


class Responder(ThreadingHTTPServer):
    """Answers for the certificates that it issues through `ca`."""

    def __init__(self, ca):
        super().__init__((HOST, 0), Handler)
        self.ca, self.url = ca, f"http://{HOST}:{self.server_port}"
        self.signer, self.delegates = (load(ca.file), ca.key), []
        self.issued, self.statuses, self.requests = {}, {}, 0
        self.is_up, self.lifetime = True, timedelta(hours=1)

    def issue(self, stem, *extensions, status=GOOD):
        """The files of a new identity that names this responder, and its key."""
        key, folder = ec.generate_private_key(ec.SECP256R1()), self.ca.folder
        access = x509.AccessDescription(x509.OID_OCSP, x509.UniformResourceIdentifier(self.url))
        names = x509.SubjectAlternativeName([x509.IPAddress(ip_address(HOST))])
        name = x509.Name.from_rfc4514_string(f"CN={stem}")
        files = folder / f"{stem}.pem", folder / f"{stem}.key"
        self.ca._write(files[0], name, key, names, x509.AuthorityInformationAccess([access]), *extensions)
        form = serialization.PrivateFormat.PKCS8
        files[1].write_bytes(key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()))
        self.issued[load(files[0]).serial_number], self.statuses[stem] = (stem, load(files[0])), status
        return files

    def sign_as(self, files):
        self.signer = load(files[0]), serialization.load_pem_private_key(files[1].read_bytes(), None)
        self.delegates = [self.signer[0]]

    def answer(self, request):
        self.requests += 1
        stem, certificate = self.issued[ocsp.load_der_ocsp_request(request).serial_number]
        now, status = datetime.now(UTC), self.statuses[stem]
        times = now - timedelta(hours=2), now + self.lifetime, now if status == REVOKED else None
        builder = ocsp.OCSPResponseBuilder().add_response(
            certificate, load(self.ca.file), hashes.SHA1(), status, *times, None
        )
        builder = builder.responder_id(ocsp.OCSPResponderEncoding.HASH, self.signer[0])
        builder = builder.certificates(self.delegates) if self.delegates else builder
        return builder.sign(self.signer[1], hashes.SHA256()).public_bytes(serialization.Encoding.DER)

    def block(self, *extensions, status=GOOD):
        cert, key = self.issue("server", *extensions, status=status)
        return f'tls {{ cert_file: "{cert}", key_file: "{key}", ca_file: "{self.ca.file}", handshake_first: true }}\n'


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(base64.b64decode(unquote(self.path[1:])))

    def do_POST(self):
        self.reply(self.rfile.read(int(self.headers["Content-Length"])))

    def reply(self, request):
        self.send_response(200 if self.server.is_up else 503)
        self.end_headers()
        self.wfile.write(self.server.answer(request) if self.server.is_up else b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def responder(ca):
    with Responder(ca) as responder:
        threading.Thread(target=responder.serve_forever, args=(0.02,), daemon=True).start()
        yield responder
        responder.shutdown()


def staple(server):
    """The status that the server staples, as OpenSSL prints it, or None."""
    command = ["openssl", "s_client", "-status", "-connect", f"{HOST}:{server.port}"]
    text = subprocess.run(command, input="", capture_output=True, text=True, timeout=15, check=False).stdout
    assert "BEGIN CERTIFICATE" in text
    return text.partition("Cert Status: ")[2].partition("\n")[0] or None


def gets_in(ca, server, identity):
    try:
        ca.upgrade(server, identity).flush()
    except (ssl.SSLError, EOFError, ConnectionError):
        return False
    return True


@pytest.mark.parametrize(
    "setting, extensions, expected",
    [
        ("", [], None),
        ("", [MUST_STAPLE], "good"),
        ("ocsp { mode: always }", [], "good"),
        ("ocsp { mode: never }", [MUST_STAPLE], None),
    ],
)
def test_the_mode_and_the_certificate_decide_on_a_staple(start, responder, setting, extensions, expected):
    assert staple(start(config=responder.block(*extensions) + setting)) == expected


def test_the_config_may_name_another_responder(start, responder):
    url, responder.url = responder.url, f"http://{HOST}:{free_port()}"
    assert staple(start(config=responder.block() + f'ocsp {{ mode: always, url: "{url}" }}')) == "good"


@pytest.mark.parametrize("status, is_up", [(REVOKED, True), (GOOD, False)])
def test_a_server_that_must_staple_does_not_start_without_a_good_status(responder, tmp_path, status, is_up):
    (config := tmp_path / "server.conf").write_text(responder.block(status=status) + "ocsp { mode: always }")
    responder.is_up = is_up
    command = [os.environ["SERVER_BIN"], "-a", HOST, "-p", str(free_port()), "-c", str(config)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=15, check=False)
    assert done.returncode == 1 and "ocsp" in done.stderr.lower()


def test_the_staple_is_renewed_and_a_revocation_stops_the_server(start, responder):
    responder.lifetime = timedelta(seconds=4)
    server = start(config=responder.block() + "ocsp { mode: always }")
    assert staple(server) == "good"
    responder.statuses["server"] = REVOKED
    server.process.wait(10)
    assert "revoked" in server.log


@pytest.mark.parametrize(
    "options, expected",
    [
        ("", [True, False, False, False]),
        ("unknown_is_good: true", [True, False, True, False]),
        ("allow_when_ca_unreachable: true", [True, False, False, True]),
        ("warn_only: true", [True, True, True, True]),
    ],
)
def test_a_client_gets_in_by_its_status_and_the_options(start, ca, responder, options, expected):
    server = start(config=ca.block(f"verify: true\nocsp_peer {{\nverify: true\n{options}\n}}"))
    identities = [responder.issue(status.name, status=status) for status in [GOOD, REVOKED, UNKNOWN]]
    outcomes = [gets_in(ca, server, identity) for identity in identities]
    responder.is_up = False
    assert [*outcomes, gets_in(ca, server, responder.issue("late"))] == expected
    assert gets_in(ca, server, ca.issue("without-a-responder"))


def test_only_a_current_response_from_the_issuer_or_its_delegate_counts(start, ca, authority, responder):
    server = start(config=ca.block("verify: true\nocsp_peer: true") + "ocsp_cache: false")
    ann = responder.issue("ann")
    responder.sign_as(responder.issue("delegate", x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.OCSP_SIGNING])))
    assert gets_in(ca, server, ann)
    responder.lifetime = timedelta(hours=-1)
    assert not gets_in(ca, server, ann)
    responder.lifetime = timedelta(hours=1)
    for signer in [ann, authority("other").issue("stranger")]:
        responder.sign_as(signer)
        assert not gets_in(ca, server, ann)


def test_responses_are_cached_across_a_restart(start, ca, responder):
    server = start(config=ca.block("verify: true\nocsp_peer: true"))
    ann, bob = responder.issue("ann"), responder.issue("bob", status=REVOKED)
    for _ in range(2):
        assert [gets_in(ca, server, identity) for identity in [ann, bob, ann, bob]] == [True, False] * 2
        assert responder.requests == 2
        server.restart()
