"""How the broker asks an OCSP responder that is particular about the method."""

import threading

import pytest
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509 import ocsp

from operations.conftest import Authority
from operations.test_tls_revocation import Handler, Responder, gets_in

REFUSAL = ocsp.OCSPResponseBuilder.build_unsuccessful(ocsp.OCSPResponseStatus.UNAUTHORIZED).public_bytes(Encoding.DER)
OK = b"HTTP/1.0 200 OK\r\n\r\n"
NOT_ALLOWED = b"HTTP/1.0 405 Method Not Allowed\r\n\r\n"


@pytest.fixture
def responder(tmp_path):
    """It sends `answers[method]` as it stands. Without one it answers properly."""

    class Particular(Handler):
        def do_GET(self):
            self.wfile.write(responder.answers["GET"])

        def reply(self, request):
            if "POST" in responder.answers:
                self.wfile.write(responder.answers["POST"])
            else:
                super().reply(request)

    with Responder(Authority(tmp_path / "ca")) as responder:
        responder.RequestHandlerClass = Particular
        threading.Thread(target=responder.serve_forever, args=(0.02,), daemon=True).start()
        yield responder
        responder.shutdown()


def test_however_a_get_is_turned_down_a_post_follows(start, responder):
    server = start(config=responder.ca.block("verify: true, ocsp_peer: true"))
    for number, answer in enumerate([b"", NOT_ALLOWED, OK + REFUSAL, OK + b"<html>", OK + bytes(300_000)]):
        responder.answers = {"GET": answer}
        assert gets_in(responder.ca, server, responder.issue(f"client{number}")), answer[:50]


def test_a_responder_that_refuses_does_not_count_as_unreachable(start, responder):
    block = responder.ca.block("verify: true, ocsp_peer { verify: true, allow_when_ca_unreachable: true }")
    server, client = start(config=block), responder.issue("client")
    responder.answers = {"GET": OK + REFUSAL, "POST": NOT_ALLOWED}
    assert not gets_in(responder.ca, server, client)
    responder.answers = {"GET": NOT_ALLOWED, "POST": NOT_ALLOWED}
    assert gets_in(responder.ca, server, client)
