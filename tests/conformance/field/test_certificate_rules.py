"""Unusual certificates get in only where Go's rules let them, and wrong ones of the same shape stay out."""

import math
import socket
import ssl
from collections.abc import Sequence

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa

from fault_helpers import Identity, Move, broker, der, der_fields, gets_in, is_nats_server, pem
from wire import HOST, TIMEOUT, free_port

Extensions = Sequence[x509.ExtensionType]
ANY, ONE, TWO = "2.5.29.32.0", "1.2.3.1", "1.2.3.2"
DEMAND = x509.PolicyConstraints(0, None)
UNKNOWN = x509.UnrecognizedExtension(x509.ObjectIdentifier("1.2.3.4"), b"\x05\0")
ELSEWHERE = x509.NameConstraints([x509.DNSName("a.example")], None)
HERE = x509.NameConstraints([x509.DNSName("localhost")], None)
ANY_USAGE, FOR_SERVERS, FOR_CLIENTS = (
    x509.ExtendedKeyUsage([getattr(x509.ExtendedKeyUsageOID, name)])
    for name in ("ANY_EXTENDED_KEY_USAGE", "SERVER_AUTH", "CLIENT_AUTH")
)
# From ONE to TWO.
MAPPING = x509.UnrecognizedExtension(
    x509.ObjectIdentifier("2.5.29.33"), der(0x30, der(0x30, der(6, b"\x2a\3\1"), der(6, b"\x2a\3\2")))
)


def policies(*names: str) -> x509.CertificatePolicies:
    return x509.CertificatePolicies([x509.PolicyInformation(x509.ObjectIdentifier(name), None) for name in names])


# Whether the client gets in, and the critical extensions of each certificate from below the root to the client's.
CHAINS = {
    "any usage all the way": (True, [ANY_USAGE], [ANY_USAGE]),
    "any usage under an issuer for servers": (False, [FOR_SERVERS], [ANY_USAGE]),
    "for servers under any usage": (False, [ANY_USAGE], [FOR_SERVERS]),
    "other policies, and no demand": (True, [policies(ONE)], [policies(TWO)]),
    "the policy that is demanded": (True, [policies(ONE), DEMAND], [policies(ONE, TWO)]),
    "another than is demanded": (False, [policies(ONE), DEMAND], [policies(TWO)]),
    "none where one is demanded": (False, [policies(ANY), DEMAND], []),
    "a gap in the policies": (False, [], [policies(ONE), DEMAND], [policies(ONE)]),
    "a demand that is not yet due": (True, [x509.PolicyConstraints(2, None)], []),
    "a demand that is due": (False, [x509.PolicyConstraints(2, None)], [], []),
    "the client's own demand": (False, [], [policies(ONE), DEMAND]),
    "any policy": (True, [policies(ONE), DEMAND], [policies(ANY)]),
    "any policy, inhibited": (False, [policies(ONE), DEMAND, x509.InhibitAnyPolicy(0)], [policies(ANY)]),
    "a mapped policy": (True, [policies(ONE), DEMAND, MAPPING], [policies(TWO)]),
    "a policy that was mapped away": (False, [policies(ONE), DEMAND, MAPPING], [policies(ONE)]),
    "mapping inhibited": (
        False,
        [policies(ONE), x509.PolicyConstraints(0, 0)],
        [policies(ONE), MAPPING],
        [policies(TWO)],
    ),
    "an unknown extension beside policies": (False, [policies(ONE), UNKNOWN]),
    "an unknown extension in an issuer": (False, [UNKNOWN], [policies(ONE)]),
    "a permitted name": (True, [HERE, policies(ONE)], [policies(ONE)]),
    "a name that is not permitted": (False, [ELSEWHERE, policies(ONE)], [policies(ONE)]),
}


@pytest.fixture
def ca(tmp_path):
    return Identity(tmp_path, "ca", is_ca=True)


def rewrite(identity: Identity, body: bytes, signature: bytes | None = None) -> None:
    """Replaces the signed part of its certificate. The issuer signs that, unless a signature is given."""
    signature = signature or identity.issuer.key.sign(body, ec.ECDSA(hashes.SHA256()))
    algorithm = der_fields(identity.certificate.tbs_certificate_bytes)[2]
    issuers = identity.cert_file.read_text().partition("-----END CERTIFICATE-----\n")[2]
    identity.cert_file.write_text(pem("CERTIFICATE", der(0x30, body, algorithm, der(3, b"\0", signature))) + issuers)


def make_version_1(identity: Identity) -> Identity:
    rewrite(identity, der(0x30, *der_fields(identity.certificate.tbs_certificate_bytes)[1:-1]))
    return identity


def test_a_chain_gets_in_only_if_it_meets_what_its_critical_extensions_demand(start, tmp_path, ca):
    server = start(config=Identity(tmp_path, "server", ca).block(verify=True))

    def client(*chain: Extensions) -> Identity:
        identity = ca
        for depth, extensions in enumerate(chain, 1):
            identity = Identity(tmp_path, f"c{depth}", identity, is_ca=depth < len(chain), critical=extensions)
        return identity

    assert [name for name, (is_good, *chain) in CHAINS.items() if gets_in(server, ca, client(*chain)) != is_good] == []


def test_a_client_of_version_1_or_that_calls_itself_a_ca_may_come_through_intermediates(start, tmp_path, ca):
    server = start(config=Identity(tmp_path, "server", ca).block(verify=True))
    here, elsewhere = (
        Identity(tmp_path, name, ca, is_ca=True, critical=[names]) for name, names in [("a", HERE), ("b", ELSEWHERE)]
    )
    assert gets_in(server, ca, make_version_1(Identity(tmp_path, "old", here)))
    assert gets_in(server, ca, Identity(tmp_path, "proud", here, is_ca=True))
    assert not gets_in(server, ca, Identity(tmp_path, "proud", elsewhere, is_ca=True))
    for issuer in [make_version_1(Identity(tmp_path, "old", ca, is_ca=True)), Identity(tmp_path, "plain", ca)]:
        assert not gets_in(server, ca, Identity(tmp_path, "client", issuer))


def test_the_signature_covers_every_extension_and_the_serial_number(start, tmp_path, ca):
    server = start(config=Identity(tmp_path, "server", ca).block(verify=True))
    client = Identity(tmp_path, "client", ca, plain=[FOR_SERVERS], critical=[policies(ONE)])
    body = client.certificate.tbs_certificate_bytes
    for_clients = body.replace(FOR_SERVERS.public_bytes(), FOR_CLIENTS.public_bytes())
    rewrite(client, for_clients, client.certificate.signature)
    assert not gets_in(server, ca, client)
    signature = ca.key.sign(for_clients, ec.ECDSA(hashes.SHA256()))
    rewrite(client, for_clients, signature)
    assert gets_in(server, ca, client)
    version, _serial, *rest = der_fields(for_clients)
    rewrite(client, der(0x30, version, der(2, b"\7"), *rest), signature)
    assert not gets_in(server, ca, client)


def test_a_trusted_certificate_with_an_unknown_critical_extension_vouches_for_nobody(start, tmp_path, ca):
    odd = Identity(tmp_path, "odd", is_ca=True, critical=[UNKNOWN])
    config = Identity(tmp_path, "server", ca).block(verify=True).replace(str(ca.cert_file), str(odd.cert_file))
    server = start(config=config)
    assert not gets_in(server, ca, odd) and not gets_in(server, ca, Identity(tmp_path, "client", odd))


def context_for(ca: Identity, identity: Identity, version: ssl.TLSVersion) -> ssl.SSLContext:
    context = ssl.create_default_context(cafile=ca.cert_file)
    context.check_hostname, context.maximum_version = False, version
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.load_cert_chain(identity.cert_file, identity.key_file)
    return context


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_an_odd_server_name_works_with_a_client_certificate_a_second_hello_and_https(start, tmp_path, ca, version):
    """The client's first key share is for another curve than the server takes."""
    block = Identity(tmp_path, "server", ca).block(verify=True).replace("{", "{ curve_preferences: [CurveP256],")
    server = start("-ms", str(https_port := free_port()), config=block)
    context = context_for(ca, Identity(tmp_path, "client", ca), version)
    client = server.client(handshake=False)
    client.sock = context.wrap_socket(client.sock, server_hostname="localhost:4222")
    client.connect()
    client.flush()
    with context.wrap_socket(socket.create_connection((HOST, https_port), TIMEOUT), server_hostname="a:1") as https:
        https.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
        assert b" 200 " in https.recv(100)


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_p521_serves_for_both_keys_and_for_the_exchange(start, tmp_path, ca, version):
    server, client = (Identity(tmp_path, name, ca, curve=ec.SECP521R1) for name in ("server", "client"))
    context = context_for(ca, client, version)
    context.set_ecdh_curve("secp521r1")
    connection = start(config=server.block(verify=True)).client(handshake=False)
    connection.sock = context.wrap_socket(connection.sock)
    connection.connect()
    connection.flush()


@pytest.mark.parametrize("curve", [ec.SECP256R1, ec.SECP384R1, ec.SECP521R1])
def test_a_sec1_key_may_lack_its_public_half_and_have_the_wrong_label(start, tmp_path, ca, curve):
    identity = Identity(tmp_path, "server", ca, curve=curve)
    *fields, _public = der_fields(identity.key_der(serialization.PrivateFormat.TraditionalOpenSSL))
    identity.key_file.write_text(pem("PRIVATE KEY", der(0x30, *fields)))
    assert gets_in(start(config=identity.block()), ca)


def rsa_key_of_6144_bits() -> rsa.RSAPrivateKey:
    """Its primes are given, because finding two of this size takes many seconds."""
    p, q, e = (13 << 3068) + 355, (15 << 3068) + 799, 65537
    d = pow(e, -1, math.lcm(p - 1, q - 1))
    numbers = rsa.RSAPrivateNumbers(p, q, d, d % (p - 1), d % (q - 1), pow(q, -1, p), rsa.RSAPublicNumbers(e, p * q))
    return numbers.private_key(unsafe_skip_rsa_key_validation=True)


def test_an_rsa_key_of_6144_bits_serves_the_server_and_a_client(start, tmp_path, ca):
    identity = Identity(tmp_path, "large", ca)
    identity.key = rsa_key_of_6144_bits()
    *before, _key, extensions = der_fields(identity.certificate.tbs_certificate_bytes)
    form = serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo
    rewrite(identity, der(0x30, *before, identity.key.public_key().public_bytes(*form), extensions))
    identity.key_file.write_text(pem("PRIVATE KEY", identity.key_der(serialization.PrivateFormat.PKCS8)))
    assert gets_in(start(config=identity.block(verify=True)), ca, identity)


def test_the_importer_trusts_a_server_under_the_same_rules(tmp_path, ca):
    if is_nats_server():
        pytest.skip("nats-server has no `store import`")
    move = Move(tmp_path)

    def is_trusted(identity: Identity, trusted: Identity = ca) -> bool:
        (config := tmp_path / "tls.conf").write_text(identity.block())
        with broker(tmp_path / "old", "-c", str(config)) as old:
            status = move.run(old.port, "--tlsca", trusted.cert_file, scheme="tls")
        assert status == 0 or "invalid peer certificate" in move.report, move.report
        return status == 0

    assert is_trusted(Identity(tmp_path, "odd", ca, is_ca=True, critical=[ANY_USAGE, policies(ONE)]))
    assert not is_trusted(Identity(tmp_path, "client", ca, plain=[FOR_CLIENTS]))
    assert not is_trusted(Identity(tmp_path, "unknown", ca, critical=[UNKNOWN]))
    # It has no names, and being the trusted certificate itself does not make up for that.
    nameless = make_version_1(Identity(tmp_path, "nameless"))
    assert not is_trusted(nameless, nameless)
