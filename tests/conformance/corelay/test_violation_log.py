"""The log says who broke a rule, and shows no secret."""

from __future__ import annotations

import pytest

from access_helpers import accounts, user
from wire import eventually

CONFIG = "max_payload: 100\nmax_sub_tokens: 3\n" + accounts(
    SHOP=f"users: [{user('ann', 'publish: {deny: xy}, subscribe: {deny: xy}')}]"
)


@pytest.mark.parametrize(
    ("operation", "words"),
    [
        ("PUB xy 0\r\n", 'Publish Violation - Subject "xy"'),
        ('PUB $NRG."x 0\r\n', r'Publish Violation - Subject "$NRG.\"x"'),
        ("PUB a _R_.x 0\r\n", 'Publish Violation - Reply "_R_.x"'),
        ("HPUB a 33 33\r\nNATS/1.0\r\nNats-Trace-Dest: xy\r\n\r\n", 'Publish Violation - Subject "xy"'),
        ("SUB xy 1", 'Subscription Violation - Subject "xy"'),
        ("SUB a _sys_ 1", 'Subscription Violation - Subject "a", Queue: "_sys_"'),
        ("SUB a.b.c.d 1", 'Subscription Violation Too Many Tokens - Subject "a.b.c.d"'),
        ("PUB a 101", ""),
    ],
)
def test_a_violation_names_the_client_the_account_and_the_user(start, operation, words):
    server = start(config=CONFIG)
    client = server.client(user="ann", name='till "1"\n[ERR]', lang="go", version="1.2", **{"pass": "pw"})
    client.send(operation + "\r\n")
    who = rf'cid:{client.info["client_id"]} - "v1.2:go:till \"1\"\n[ERR]" - "SHOP/user:ann" - '
    eventually(lambda: who + words in server.log)


def test_a_token_is_named_and_never_shown(start):
    server = start(config="authorization { token: right-secret }")
    server.client(auth_token="right-secret").pub("$NRG.x")
    server.client(handshake=False).send('CONNECT {"auth_token":"wrong-secret"}\r\n')
    eventually(lambda: '"$G/token" - Publish Violation' in server.log and 'error - Token "[REDACTED]"' in server.log)
    assert "-secret" not in server.log
