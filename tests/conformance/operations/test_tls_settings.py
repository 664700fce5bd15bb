"""What each key of a `tls` block means."""

import hashlib
import os
import socket
import ssl
import time
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from operations.conftest import greeted
from wire import HOST, TIMEOUT

REFUSED = (ssl.SSLError, EOFError, ConnectionError)
TLS_1_2, TLS_1_3 = ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3


def context_for(ca, version=TLS_1_3, ciphers=None, curve=None, identity=None):
    context = ssl.create_default_context(cafile=ca.file)
    context.maximum_version = version
    if ciphers:
        context.set_ciphers(ciphers)
    if curve:
        context.set_ecdh_curve(curve)
    if identity:
        context.load_cert_chain(*identity)
    return context


def upgraded(server, context, name=HOST):
    client = server.client(handshake=False)
    client.sock = context.wrap_socket(client.sock, server_hostname=name)
    client.connect()
    client.flush()
    return client


def pin(identity):
    key = x509.load_pem_x509_certificate(identity[0].read_bytes()).public_key()
    der = key.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.sha256(der).hexdigest()


@pytest.mark.parametrize("rsa", [False, True])
def test_every_cipher_carries_messages_around_the_size_of_a_record(start, ca, rsa):
    server = start(config=ca.block(pkcs1_rsa=rsa))
    for version, ciphers in [(TLS_1_3, None), *((TLS_1_2, name) for name in ["AES128", "AES256", "CHACHA20"])]:
        client = upgraded(server, context_for(ca, version, ciphers))
        assert client.sock.version() == version.name.replace("_", ".")
        assert not ciphers or ciphers in client.sock.cipher()[0]
        client.sub("a")
        for size in [0, 16_360, 16_384, 1 << 20]:
            body = os.urandom(size)
            client.pub("a", body)
            assert client.next().data == body
        client.close()


def test_versions_suites_and_curves_that_are_not_listed_are_not_negotiated(start, ca):
    suite = 'cipher_suites: ["TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384"]\ncurve_preferences: ["CurveP384"]'
    server = start(config=ca.block(suite))
    assert upgraded(server, context_for(ca, TLS_1_2)).sock.cipher()[0] == "ECDHE-ECDSA-AES256-GCM-SHA384"
    assert upgraded(server, context_for(ca)).sock.version() == "TLSv1.3"
    for context in [context_for(ca, TLS_1_2, "AES128"), context_for(ca, curve="prime256v1")]:
        with pytest.raises(REFUSED):
            upgraded(server, context)
    server = start(config=ca.block('min_version: "1.3"'))
    upgraded(server, context_for(ca))
    with pytest.raises(REFUSED):
        upgraded(server, context_for(ca, TLS_1_2))


def test_the_name_that_a_client_asks_for_chooses_the_certificate(start, ca):
    hosts = {"a": "a.example.com", "b": "*.b.example.com"}
    pairs = [ca.issue(stem, f"CN={stem}", dns=host) for stem, host in hosts.items()]
    listed = ", ".join(f'{{cert_file: "{cert}", key_file: "{key}"}}' for cert, key in pairs)
    server = start(config=f"tls {{ certs: [{listed}] }}")
    context = context_for(ca)
    context.check_hostname = False
    for name, expected in [("a.example.com", "a"), ("X.b.example.com", "b"), ("b.example.com", "a"), (HOST, "a")]:
        assert upgraded(server, context, name).sock.getpeercert()["subject"] == ((("commonName", expected),),)


def test_allow_non_tls_serves_both_kinds_of_client_however_long_a_plain_one_waits(start, ca):
    server = start(config=ca.block().replace("timeout: 10", "timeout: 1") + "allow_non_tls: true")
    late, plain, secure = server.client(handshake=False), server.client(), upgraded(server, context_for(ca))
    assert plain.info["tls_available"] is True and not plain.info.get("tls_required")
    secure.sub("a")
    plain.pub("a", "hello")
    assert secure.next().data == b"hello"
    time.sleep(1.2)
    late.connect()
    late.flush()


def test_with_a_fallback_delay_a_silent_client_gets_info_and_may_upgrade(start, ca):
    server = start(config=ca.block('handshake_first: "400ms"'), monitor=True)
    first = ca.first(server)
    began = time.monotonic()
    later = ca.upgrade(server)
    assert time.monotonic() - began > 0.35
    for name, client in [("first", first), ("later", later)]:
        client.connect(name=name)
        client.flush()
    facts = {conn.get("name"): conn for conn in server.monitor("/connz")["connections"]}
    assert facts["first"]["tls_first"] is True and "tls_first" not in facts["later"]
    assert (facts["later"]["tls_version"], facts["later"]["tls_cipher_suite"][:4]) == ("1.3", "TLS_")


def test_a_handshake_has_its_timeout_and_the_time_to_log_in_starts_after_it(start, ca, admits):
    config = ca.block().replace("timeout: 10", "timeout: 2") + "authorization { token: t, timeout: 1 }"
    server = start(config=config)
    silent, halfway, slow = (server.client(handshake=False) for _ in range(3))
    halfway.send(b"\x16\x03\x01\x02\x00\x01")
    time.sleep(1.1)
    slow.sock = ca.wrap(slow.sock)
    assert admits(slow, auth_token="t")
    idle = ca.upgrade(server)
    assert silent.closed() and halfway.closed()
    assert idle.last_words() == [b"-ERR 'Authentication Timeout'"]


def test_what_a_client_sends_with_its_last_handshake_message_and_before_it_hangs_up_is_delivered(start, ca):
    server = start(config=ca.block())
    subscriber = upgraded(server, context_for(ca))
    subscriber.sub("a")
    sock = server.client(handshake=False).sock
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    tls = context_for(ca).wrap_bio(incoming, outgoing, server_hostname=HOST)
    while True:
        try:
            tls.do_handshake()
            break
        except ssl.SSLWantReadError:
            for byte in outgoing.read():
                sock.sendall(bytes([byte]))
            incoming.write(sock.recv(1 << 16))
    tls.write(b'CONNECT {"verbose":false}\r\nPUB a 100000\r\n' + b"x" * 100_000 + b"\r\n")
    sock.sendall(outgoing.read())
    sock.shutdown(socket.SHUT_WR)
    assert subscriber.next().data == b"x" * 100_000


def test_a_forged_record_ends_the_connection(start, ca):
    client = upgraded(start(config=ca.block()), context_for(ca))
    os.write(client.sock.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))
    with pytest.raises(ssl.SSLError, match="BAD_RECORD_MAC"):
        client.control()


def test_only_pinned_certificates_get_in_and_a_reload_ends_those_that_it_unpins(start, ca, reload):
    ann, bob, eve = (ca.issue(name, f"CN={name}") for name in ["ann", "bob", "eve"])
    server = start(config=ca.block(f'verify: true\npinned_certs: ["{pin(ann)}", "{pin(bob)}"]'), monitor=True)
    stays, goes = (
        upgraded(server, context_for(ca, TLS_1_2, identity=ann)),
        upgraded(server, context_for(ca, identity=bob)),
    )
    with pytest.raises(REFUSED):
        upgraded(server, context_for(ca, identity=eve))
    reload(server, ca.block(f'verify: true\npinned_certs: ["{pin(ann)}"]'))
    assert goes.closed()
    stays.flush()
    shown = server.monitor("/connz?auth=1")["connections"][0]["tls_peer_certs"][0]
    assert (shown["subject"], shown["spki_sha256"]) == ("CN=ann", pin(ann))


def test_a_reload_replaces_the_certificate_and_keeps_open_connections(start, ca, reload):
    server = start(config=ca.block(subject="CN=old"), monitor=True)
    before = upgraded(server, context_for(ca))
    reload(server, ca.block(subject="CN=new"))
    assert upgraded(server, context_for(ca)).sock.getpeercert()["subject"] == ((("commonName", "new"),),)
    before.flush()


def test_verify_and_map_prefers_emails_and_compares_distinguished_names_by_their_parts(start, ca):
    users = ["ann@example.com", "app.example.com", "cn=bob, o=Acme", "O=Acme,CN=cy", "CN=di,DC=example,DC=com"]
    listed = ", ".join(f'{{user: "{user}"}}' for user in users)
    server = start(config=ca.block("verify_and_map: true") + f"authorization {{ users: [{listed}] }}")
    for user, identity in zip(
        users,
        [
            {"subject": "CN=bob,O=Acme", "email": users[0], "dns": users[1]},
            {"subject": "CN=bob,O=Acme", "email": "nobody@example.com", "dns": users[1]},
            {"subject": "CN=bob,O=Acme"},
            {"subject": "CN=cy,O=Acme"},
            {"subject": "CN=di,DC=example,DC=com"},
        ],
        strict=True,
    ):
        client = upgraded(server, context_for(ca, identity=ca.issue("client", **identity)))
        assert client.request("$SYS.REQ.USER.INFO").json()["data"]["user"] == user


def test_a_certificate_that_is_itself_in_ca_file_is_trusted(start, ca, authority):
    other = authority("other")
    identities = []
    for owner in [ca, other]:
        key_file = owner.folder / "ca.key"
        form = serialization.PrivateFormat.TraditionalOpenSSL
        key_file.write_bytes(owner.key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption()))
        identities.append((owner.file, key_file))
    server = start(config=ca.block("verify: true"))
    for version in [TLS_1_2, TLS_1_3]:
        upgraded(server, context_for(ca, version, identity=identities[0]))
        with pytest.raises(REFUSED):
            upgraded(server, context_for(ca, version, identity=identities[1]))


CA, NOT_CA = x509.BasicConstraints(True, None), x509.BasicConstraints(False, None)
SIGNS_NO_CERTIFICATES = x509.KeyUsage(True, *[False] * 8)
FOR_SERVERS = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH])


class Made:
    """A certificate with these critical extensions. Without an issuer it signs itself."""

    def __init__(self, name, *extensions, issuer=None, expired=False, key=None):
        self.name, self.key = (
            x509.Name.from_rfc4514_string(f"CN={name}"),
            key or ec.generate_private_key(ec.SECP256R1()),
        )
        signer, end = issuer or self, datetime.now(UTC) + timedelta(days=-1 if expired else 1)
        builder = x509.CertificateBuilder(
            signer.name, self.name, self.key.public_key(), x509.random_serial_number(), end - timedelta(days=2), end
        )
        for extension in extensions:
            builder = builder.add_extension(extension, True)
        self.pem = builder.sign(signer.key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM)
        self.chain = self.pem + issuer.chain if issuer else b""


@pytest.fixture
def trusting(start, ca, tmp_path):
    """`trusting(*certificates)` starts a broker with that `ca_file`, and gives a test of whether it lets one in."""

    def trusting(*listed):
        ca_file, own_file = tmp_path / "listed.pem", tmp_path / "own.pem"
        ca_file.write_bytes(b"".join(made.pem for made in listed))
        server = start(config=ca.block("verify: true").replace(str(ca.file), str(ca_file)))

        def gets_in(made):
            form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
            own_file.write_bytes((made.chain or made.pem) + made.key.private_bytes(*form))
            try:
                upgraded(server, context_for(ca, identity=[own_file]))
            except REFUSED:
                return False
            return True

        return gets_in

    return trusting


def test_only_a_current_authority_that_may_sign_for_clients_vouches_for_them(trusting):
    root, short = Made("root", CA), Made("short", x509.BasicConstraints(True, 0))
    lapsed = Made("renewed", CA, expired=True)
    unfit = {
        "no CA": Made("a", NOT_CA),
        "expired": Made("b", CA, expired=True),
        "key usage": Made("c", CA, SIGNS_NO_CERTIFICATES),
        "for servers": Made("d", CA, FOR_SERVERS),
    }
    gets_in = trusting(root, short, lapsed, Made("renewed", CA, key=lapsed.key), *unfit.values())
    unfit["path length"] = Made("e", CA, issuer=short)
    unfit["key usage of an intermediate"] = Made("f", CA, SIGNS_NO_CERTIFICATES, issuer=root)
    for issuer in [root, short, lapsed, Made("g", CA, issuer=root)]:
        assert gets_in(Made("admin", NOT_CA, issuer=issuer)), issuer.name
    for kind in [NOT_CA, CA]:
        assert [flaw for flaw, issuer in unfit.items() if gets_in(Made("admin", kind, issuer=issuer))] == []


def test_a_ca_file_without_an_authority_admits_only_what_it_lists(trusting):
    alice = Made("alice", NOT_CA)
    gets_in = trusting(alice)
    assert gets_in(alice) and not gets_in(Made("admin", NOT_CA, issuer=alice))


def test_a_client_certificate_that_calls_itself_a_ca_is_judged_like_any_other(trusting):
    root, narrow = Made("root", CA), Made("narrow", CA, x509.NameConstraints([x509.DNSName("a.example")], None))
    gets_in = trusting(root, narrow)
    assert gets_in(Made("ann", CA, issuer=root))
    unknown = x509.UnrecognizedExtension(x509.ObjectIdentifier("1.2.3.4"), b"\x05\0")
    unfit = {
        "expired": Made("ann", CA, issuer=root, expired=True),
        "for servers": Made("ann", CA, FOR_SERVERS, issuer=root),
        "unknown extension": Made("ann", CA, unknown, issuer=root),
        "name": Made("ann", CA, x509.SubjectAlternativeName([x509.DNSName("b.example")]), issuer=narrow),
        "impostor": Made("ann", CA, issuer=Made("root", CA)),
    }
    assert [flaw for flaw, made in unfit.items() if gets_in(made)] == []


def test_handshakes_beyond_the_rate_limit_are_turned_away(start, ca):
    server = start(config=ca.block("connection_rate_limit: 2"))
    clients = [server.client(handshake=False) for _ in range(6)]
    assert clients[-1].last_words() == [b"-ERR 'Connection throttling is active. Please try again later.'"]
    time.sleep(1.1)
    upgraded(server, context_for(ca))


def test_a_proxy_header_comes_before_the_handshake_and_gives_the_address(start, ca):
    server = start(config=ca.block("handshake_first: true") + "proxy_protocol: true", monitor=True)
    sock = socket.create_connection((HOST, server.port), TIMEOUT)
    sock.sendall(b"PROXY TCP4 192.0.2.7 192.0.2.1 5555 4222\r\n")
    client = greeted(server, ca.wrap(sock))
    assert client.info["client_ip"] == "192.0.2.7"
    client.connect()
    client.flush()
