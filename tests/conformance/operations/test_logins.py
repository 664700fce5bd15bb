"""Credentials of every kind, and what a connection may do before and around its CONNECT."""

import base64
import json

import bcrypt
import pytest

from access_helpers import VIOLATION, accounts, no_publish, no_subscription, subjects, user, users
from wire import eventually


def hashed(secret, prefix="2a"):
    return f"${prefix}" + bcrypt.hashpw(secret.encode(), bcrypt.gensalt(4)).decode()[3:]


def connect_line(name, password="pw", **fields):
    return f"CONNECT {json.dumps({'verbose': False, 'user': name, 'pass': password} | fields)}\r\n"


def info_after_pong(server, **fields):
    client = server.client(handshake=False)
    client.connect(**fields)
    client.send("PING\r\n")
    assert client.line() == b"PONG"
    return json.loads(client.line().removeprefix(b"INFO "))


def test_a_token_is_read_from_auth_token_alone(start, admits):
    server = start("--auth", "t0ken")
    assert admits(server, auth_token="t0ken", user="ignored", password="ignored")
    for fields in [{"password": "t0ken"}, {"token": "t0ken"}, {"auth_token": ""}, {"auth_token": "t0ken "}]:
        assert not admits(server, **fields), fields
    assert not admits(server, auth_token=None)


def test_a_token_and_a_single_password_may_be_bcrypt_hashes(start, admits):
    digest = hashed("secret")
    server = start(config=f'authorization {{ token: "{digest}" }}')
    assert [admits(server, auth_token=token) for token in ["secret", "Secret", digest, ""]] == [True] + [False] * 3
    server = start("--user", "ann", "--pass", digest)
    assert [admits(server, word, user="ann") for word in ["secret", "Secret", digest, ""]] == [True] + [False] * 3
    assert not admits(server, "secret", user="bob")


def test_names_and_passwords_in_a_list_match_exactly(start, admits):
    server = start(
        config=f"""authorization {{ users: [
          {{user: ann, password: pw}}
          {{username: Ann, pass: other}}
          {{user: "zoë smith", password: "p\\"ä\\\\ss wörd"}}
          {{user: open}}
          {{user: y, password: "{hashed("pw", "2y")}"}}
          {{user: long, password: "{hashed("x" * 72)}"}}
          {{user: dollar, password: "$2money"}}
        ] }}"""
    )
    good = [("ann", "pw"), ("Ann", "other"), ("zoë smith", 'p"ä\\ss wörd'), ("open", None), ("open", ""), ("y", "pw")]
    for name, password in [*good, ("long", "x" * 72), ("dollar", "$2money")]:
        assert admits(server, password, user=name), name
    bad = [("Ann", "pw"), ("ANN", "pw"), ("ann", "pw\0"), ("ann", "p"), ("ann", ""), ("", "pw"), ("open", "any")]
    for name, password in [*bad, ("y", ""), ("long", "x" * 71)]:
        assert not admits(server, password, user=name), (name, password)
    assert not admits(server, auth_token="pw")
    assert admits(server, "pw", user="ann", auth_token="ignored", jwt="ignored", nkey="ignored", sig="ignored")


def test_a_client_cannot_name_its_account(start, admits):
    server = start(config=accounts(A="", B=""))
    for fields in [{"account": "B"}, {"account": "A"}, {"new_account": True}]:
        assert not admits(server, "pw", user="a", **fields), fields


def test_credentials_are_ignored_where_none_are_required(server, admits):
    assert {"auth_required", "nonce"}.isdisjoint(server.client(handshake=False).info)
    assert admits(server, "pw", user="ann", auth_token="t", nkey="n", sig="s")


def test_a_signature_is_unpadded_url_base64_or_padded_standard_base64(start, admits, nkey):
    key = nkey()
    server = start(config=f"authorization {{ timeout: 10, users: [{{nkey: {key.public}}}, {user('ann')}] }}")

    def signed(encode, public=key.public, **fields):
        # Only a signature whose two alphabets differ tells the encodings apart.
        while True:
            client = server.client(handshake=False)
            raw = key.private.sign(client.info["nonce"].encode())
            if base64.b64encode(raw) != base64.urlsafe_b64encode(raw):
                return admits(client, nkey=public, sig=encode(raw).decode(), **fields)

    assert signed(lambda raw: base64.urlsafe_b64encode(raw).rstrip(b"="))
    assert signed(base64.b64encode)
    assert signed(base64.b64encode, user="ann", password="wrong")
    assert not signed(lambda raw: base64.b64encode(raw[:-1]))
    assert not signed(lambda raw: base64.b64encode(raw + b"x"))
    assert not signed(lambda raw: base64.b64encode(bytes([raw[0] ^ 1]) + raw[1:]))
    assert not signed(lambda raw: b"not base64!")
    assert not signed(lambda raw: b"")
    assert not signed(base64.b64encode, public=key.public.lower())
    assert not signed(base64.b64encode, public=nkey().public, user="ann", password="pw")
    assert not admits(server, user=key.public)
    assert admits(server, "pw", user="ann")
    nonce = server.client(handshake=False).info["nonce"]
    assert len(nonce) == 15 and len(base64.urlsafe_b64decode(nonce + "=")) == 11


def test_an_nkey_user_has_an_account_and_permissions(start, login, nkey, errors, received):
    key = nkey()
    listed = f"users: [{{nkey: {key.public}, permissions: {{publish: mine}}}}, {user('a')}]"
    server = start(config=accounts(A=listed, B=""))
    near, far, client = login(server, "a"), login(server, "b"), server.client(handshake=False)
    client.connect(nkey=key.public, sig=key.sign(client.info["nonce"]))
    near.sub(">")
    far.sub(">")
    client.pub("mine")
    client.pub("other")
    assert errors(client) == no_publish("other")
    assert (subjects(received(near)), received(far)) == (["mine"], [])


def test_no_auth_user_applies_with_or_without_a_connect(start, login, admits, errors, received):
    guest = user("guest", "publish: {deny: secret}")
    server = start(config=accounts(A=f"users: [{guest}, {user('a')}]", B="") + "no_auth_user: guest")
    near, far = login(server, "a"), login(server, "b")
    near.sub(">")
    far.sub(">")
    silent = server.client(handshake=False)
    silent.send("PUB hello 0\r\n\r\nPUB secret 0\r\n\r\n")
    assert errors(silent) == ["+OK", *no_publish("secret")]
    empty = server.client(user="", auth_token="", **{"pass": ""})
    empty.pub("again")
    empty.pub("secret")
    assert errors(empty) == no_publish("secret")
    assert (subjects(received(near)), received(far)) == (["hello", "again"], [])
    assert admits(server, "pw", user="guest")
    for fields in [{"user": "guest"}, {"user": "guest", "password": "no"}, {"password": "pw"}, {"auth_token": "t"}]:
        assert not admits(server, **fields), fields


def test_no_auth_user_may_be_an_nkey(start, admits, nkey, errors):
    key = nkey()
    listed = f"{{nkey: {key.public}, permissions: {{publish: mine}}}}"
    server = start(config=f"authorization {{ users: [{listed}] }}\nno_auth_user: {key.public}")
    client = server.client()
    client.pub("other")
    assert errors(client) == no_publish("other")
    assert not admits(server, nkey=nkey().public)


def test_with_users_in_the_system_account_alone_anonymous_clients_join_the_global_account(start, login, admits):
    system = accounts(SYS="") + "system_account: SYS\n"
    for config in [system, f'accounts {{ "$SYS" {{ users: [{user("sys")}] }} }}']:
        server = start(config=config)
        assert server.client(handshake=False).info["auth_required"] is True
        assert info_after_pong(server)["remote_account"] == "$G"
        assert login(server, "sys").take() == []
        assert not admits(server, "wrong", user="sys")
        assert not admits(server, "pw", user="nobody")


@pytest.mark.parametrize(
    "config",
    [
        accounts(SYS="", A="") + "system_account: SYS",
        accounts(SYS="") + users() + "system_account: SYS",
        accounts(A=""),
    ],
    ids=["another account", "an authorization block", "no system account"],
)
def test_any_other_user_closes_the_global_account_to_anonymous_clients(start, admits, config):
    assert not admits(start(config=config))


def test_a_client_that_does_not_log_in_is_closed_at_the_timeout(start, login):
    server = start(config=users("timeout: 0.7"))
    punctual = login(server, "free")
    silent, halfway = server.client(handshake=False), server.client(handshake=False)
    halfway.send('CONNECT {"user":"free",')
    assert silent.last_words() == halfway.last_words() == [b"-ERR 'Authentication Timeout'"]
    punctual.flush()


def test_nothing_takes_effect_before_a_connect_or_behind_a_refused_one(start, login, received):
    server = start(config=f'authorization {{ users: [{user("free")}, {{user: slow, password: "{hashed("pw")}"}}] }}')
    watcher = login(server, "free")
    watcher.sub("a")
    early = ["PONG\r\n", "UNSUB 1\r\n", "HPUB a 12 12\r\nNATS/1.0\r\n\r\n\r\n", "INFO {}\r\n", "nonsense\r\n", "\r\n"]
    refused = [connect_line(name, "wrong") for name in ["free", "slow", "nobody"]]
    for first in early + refused:
        client = server.client(handshake=False)
        client.send(first + connect_line("free") + "PUB a 0\r\n\r\nPING\r\n")
        assert client.last_words() == [VIOLATION], first
    for malformed in ["CONNECT {\r\n", 'CONNECT {"user":"free","pass":7}\r\n', "CONNECT []\r\n", "CONNECX {}\r\n"]:
        client = server.client(handshake=False)
        client.send(malformed + "PUB a 0\r\n\r\nPING\r\n")
        assert b"PONG" not in client.last_words(), malformed
    assert received(watcher) == []


def test_operations_sent_behind_a_connect_run_in_order_as_that_user(start, errors):
    rules = 'permissions: {publish: {deny: "no"}, subscribe: {deny: "no"}}'
    listed = f'{{user: plain, password: pw, {rules}}}, {{user: slow, password: "{hashed("pw")}", {rules}}}'
    server = start(config=f"authorization {{ users: [{listed}] }}")
    bodies = [f"{number:04}" * 250 for number in range(200)]
    for name in ["plain", "slow"]:
        client = server.client(handshake=False)
        burst = "".join(f"PUB {name} 1000\r\n{body}\r\n" for body in bodies)
        client.send(
            connect_line(name).replace("CONNECT", "connect") + f"SUB no 1\r\nSUB {name} 2\r\nPUB no 0\r\n\r\n" + burst
        )
        assert errors(client) == no_subscription("no") + no_publish("no")
        assert [msg.data.decode() for msg in client.take()] == bodies


def test_a_second_connect_logs_in_afresh_and_drops_the_subscriptions(start, login, errors, received):
    limited = user("limited", "publish: mine")
    server = start(config=accounts(A="", B=f"users: [{user('b')}, {limited}]"))
    client, a, b = login(server, "a"), login(server, "a"), login(server, "b")
    client.sub("old")
    a.sub("mine")
    b.sub("mine")
    client.pub("mine", "as a")
    client.send(connect_line("limited"))
    client.pub("mine", "as limited")
    client.pub("other")
    assert errors(client) == no_publish("other")
    assert [[msg.data for msg in received(each)] for each in (a, b)] == [[b"as a"], [b"as limited"]]
    a.pub("old")
    b.pub("old")
    assert received(client, a, b) == []
    client.send(connect_line("b"))
    client.pub("other")
    assert errors(client) == []
    client.sub("new")
    client.send(connect_line("b"))
    client.flush()
    b.pub("new")
    assert received(client, b) == []
    client.send(connect_line("b", "wrong"))
    assert client.last_words() == [VIOLATION]


def test_allowed_connection_types_bind_passwords_nkeys_and_no_auth_user(start, admits, nkey):
    key = nkey()
    server = start(
        config=f"""authorization {{ users: [
          {{user: tcp, password: pw, allowed_connection_types: ["STANDARD"]}}
          {{user: both, password: pw, allowed_connection_types: ["websocket", "standard"]}}
          {{user: web, password: pw, allowed_connection_types: ["WEBSOCKET"]}}
          {{user: others, password: pw, allowed_connection_types: ["MQTT", "LEAFNODE", "IN_PROCESS"]}}
          {{nkey: {key.public}, allowed_connection_types: ["WEBSOCKET"]}}
        ] }}
        no_auth_user: web"""
    )
    assert [admits(server, "pw", user=name) for name in ["tcp", "both", "web", "others"]] == [True, True, False, False]
    client = server.client(handshake=False)
    assert not admits(client, nkey=key.public, sig=key.sign(client.info["nonce"]))
    assert not admits(server)
    client = server.client(handshake=False)
    client.send("PING\r\n")
    assert client.last_words() == [VIOLATION]


def test_the_info_after_the_first_pong_names_the_account(start):
    server = start(config=accounts(A="", SYS="") + users() + "system_account: SYS")
    greeting = server.client(handshake=False).info
    assert greeting["auth_required"] is True
    assert {"nonce", "connect_info", "remote_account", "acc_is_sys"}.isdisjoint(greeting)
    for name, account, system in [("a", "A", None), ("free", "$G", None), ("sys", "SYS", True)]:
        info = info_after_pong(server, user=name, **{"pass": "pw"})
        assert (info["connect_info"], info["remote_account"], info.get("acc_is_sys")) == (True, account, system)
        assert info["server_id"] == greeting["server_id"]
    old = server.client(handshake=False)
    old.send(connect_line("a", protocol=0) + "PING\r\nPING\r\n")
    assert [old.line(), old.line()] == [b"PONG", b"PONG"]


def test_a_trace_log_holds_no_password_token_or_signature(start, admits, nkey):
    key, digest = nkey(), hashed("hashed-secret")
    listed = f'{{user: ann, password: plain-secret}}, {{user: bob, password: "{digest}"}}, {{nkey: {key.public}}}'
    server = start("-DV", config=f"authorization {{ users: [{listed}] }}")
    assert admits(server, "plain-secret", user="ann", auth_token="spare-secret")
    assert admits(server, "hashed-secret", user="bob")
    assert not admits(server, "wrong-secret", user="ann")
    client = server.client(handshake=False)
    signature = key.sign(client.info["nonce"])
    assert admits(client, nkey=key.public, sig=signature)
    client.pub("the.last.line")
    tokens = start("-DV", config="authorization { token: token-secret }")
    assert not admits(tokens, auth_token="wrong-secret")
    tokens.client(auth_token="token-secret").pub("the.last.line")
    for each in (server, tokens):
        eventually(lambda each=each: "the.last.line" in each.log)
        assert "CONNECT" in each.log and "authentication error" in each.log
        for secret in ["-secret", digest, signature]:
            assert secret not in each.log


def test_a_trusted_proxy_signs_the_nonce_and_a_user_may_require_one(start, admits, nkey):
    proxy, stranger = nkey(), nkey()
    trusted = f"proxies {{ trusted: [{{key: {nkey().public}}}, {{key: {proxy.public}}}] }}\n"
    listed = f"{user('direct')}, {{user: behind, password: pw, proxy_required: true}}"
    server = start(config=trusted + f"authorization {{ users: [{listed}] }}")

    def through(server, signer, name, password="pw"):
        client = server.client(handshake=False)
        return admits(client, password, user=name, proxy_sig=signer.sign(client.info["nonce"]))

    assert admits(server, "pw", user="direct") and through(server, proxy, "direct") and through(server, proxy, "behind")
    assert not admits(server, "pw", user="behind")
    assert not admits(server, "pw", user="direct", proxy_sig="not base64!")
    assert not through(server, proxy, "behind", "wrong")
    assert not through(server, stranger, "behind")
    assert not through(server, stranger, "direct")
    single = start(config=trusted + "authorization { user: ann, password: pw, proxy_required: true }")
    assert through(single, proxy, "ann")
    assert not admits(single, "pw", user="ann")
