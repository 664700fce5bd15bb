"""What a reload does to live connections when logins, permissions or limits change."""

import signal

import bcrypt

from access_helpers import (
    VIOLATION,
    accounts,
    imported,
    imports,
    no_publish,
    no_subscription,
    publish,
    subjects,
    subscribe,
    user,
    users,
)
from wire import eventually

# Enough publishes on one subject for any cache of routes or verdicts to hold it.
OFTEN = 200


def listed(*entries):
    return "authorization { timeout: 10, users: [" + ", ".join(entries) + "] }\n"


def hashed(name, password):
    return f'{{user: {name}, password: "{bcrypt.hashpw(password.encode(), bcrypt.gensalt(4)).decode()}"}}'


def test_a_connection_stays_only_if_its_credentials_still_fit(start, login, reload, admits):
    names = ["same", "changed", "hashed", "rehashed", "rotated", "retyped"]
    before = [*map(user, names[:3]), hashed("rehashed", "pw"), hashed("rotated", "pw"), user("retyped")]
    server = start(config=listed(*before), monitor=True)
    clients = {name: login(server, name) for name in names}
    after = [user("same"), "{user: changed, password: new}", hashed("hashed", "pw"), hashed("rehashed", "pw")]
    after += [hashed("rotated", "new"), "{user: retyped, password: pw, allowed_connection_types: [WEBSOCKET]}"]
    reload(server, listed(*after))
    for name in ["changed", "rotated", "retyped"]:
        assert clients[name].last_words() == [VIOLATION], name
        assert not admits(server, "pw", user=name)
    for name in ["same", "hashed", "rehashed"]:
        clients[name].flush()
    assert admits(server, "new", user="changed") and admits(server, "new", user="rotated")


def test_nkeys_come_and_go(start, reload, admits, nkey, errors):
    stays, leaves, joins = nkey(), nkey(), nkey()
    server = start(config=listed(f"{{nkey: {stays.public}}}", f"{{nkey: {leaves.public}}}"), monitor=True)

    def attempt(key):
        client = server.client(handshake=False)
        return admits(client, nkey=key.public, sig=key.sign(client.info["nonce"])) and client

    staying, leaving = attempt(stays), attempt(leaves)
    reload(server, listed(f"{{nkey: {stays.public}, permissions: {{publish: a}}}}", f"{{nkey: {joins.public}}}"))
    assert leaving.closed()
    publish(staying, "b")
    assert errors(staying) == no_publish("b")
    assert attempt(joins) and not attempt(leaves)


def test_authentication_is_turned_on_changed_and_turned_off(start, reload, admits):
    server = start(config="", monitor=True)
    anonymous, prepared = server.client(), server.client(auth_token="one")
    reload(server, "authorization { token: one }")
    assert anonymous.last_words() == [VIOLATION]
    prepared.flush()
    assert server.client(handshake=False).info["auth_required"] is True
    reload(server, "authorization { token: two }")
    assert prepared.last_words() == [VIOLATION]
    assert not admits(server, auth_token="one")
    current = server.client(auth_token="two")
    current.sub("a")
    reload(server, "")
    newcomer = server.client()
    assert "auth_required" not in newcomer.info
    newcomer.pub("a")
    assert current.next().subject == "a"


def test_anonymous_clients_follow_no_auth_user_until_it_is_removed(start, reload, admits, errors):
    server = start(config=users(guest="publish: a") + "no_auth_user: guest", monitor=True)
    anonymous = server.client()
    reload(server, users(guest="publish: b") + "no_auth_user: guest")
    publish(anonymous, "a", "b")
    assert errors(anonymous) == no_publish("a")
    reload(server, users())
    assert anonymous.closed()
    assert not admits(server)


def test_anonymous_clients_beside_a_system_account_survive_a_reload(start, reload, admits):
    config = accounts(SYS="") + "system_account: SYS\n"
    server = start(config=config, monitor=True)
    client = server.client()
    client.sub("a")
    reload(server, config + "max_payload: 4096")
    server.client().pub("a")
    assert client.next().subject == "a"


def test_users_that_move_or_lose_their_account_are_disconnected(start, login, reload, admits, received):
    server = start(config=accounts(A=f"users: [{user('a')}, {user('mover')}]", B="", C=""), monitor=True)
    a, b, c, mover = (login(server, name) for name in ["a", "b", "c", "mover"])
    for client in (a, b, mover):
        client.sub("x")
    reload(server, accounts(A="", B=f"users: [{user('b')}, {user('mover')}]", D=""))
    assert mover.last_words() == c.last_words() == []
    assert not admits(server, "pw", user="c")
    moved, d = login(server, "mover"), login(server, "d")
    d.sub("x")
    publish(moved, "x")
    assert [len(received(client, moved)) for client in (a, b, d)] == [0, 1, 0]


def test_publish_permissions_change_for_subjects_in_heavy_use(start, login, reload, errors, received):
    server = start(config=users(app=None), monitor=True)
    app, watcher = login(server, "app"), login(server, "free")
    watcher.sub("*")
    steps = [(None, "ab"), ("publish: {deny: a}", "b"), ("publish: a", "a"), ('publish: {deny: ">"}', ""), (None, "ab")]
    for rules, allowed in steps:
        reload(server, users(app=rules))
        publish(app, *"ab" * OFTEN)
        assert errors(app) == no_publish(*(subject for subject in "ab" * OFTEN if subject not in allowed)), rules
        assert subjects(received(watcher)) == list(allowed * OFTEN), rules


def test_a_deny_starts_and_stops_filtering_a_live_wildcard(start, login, reload, received):
    server = start(config=users(reader=None), monitor=True)
    reader, publisher = login(server, "reader"), login(server, "free")
    reader.sub("*")
    for rules, allowed in [(None, "ab"), ("subscribe: {deny: a}", "b"), ("subscribe: {deny: b}", "a"), (None, "ab")]:
        reload(server, users(reader=rules))
        publish(publisher, *"ab" * OFTEN)
        assert subjects(received(reader, publisher)) == list(allowed * OFTEN), rules


def test_cancelled_subscriptions_are_named_and_do_not_come_back(start, login, reload, errors, received):
    server = start(config=users(app=None), monitor=True)
    app, member, publisher = (login(server, name) for name in ["app", "free", "free"])
    subscribe(app, "jobs q", "jobs r", "wide.*", "wide.one")
    app.flush()
    publish(publisher, *["jobs", "wide.one"] * OFTEN)
    assert len(received(app, publisher)) == 4 * OFTEN
    member.sub("jobs", "q")
    reload(server, users(app='subscribe: ["jobs r", "wide.one"]'))
    [queue, wide] = no_subscription("jobs q", "wide.*")
    assert sorted(errors(app)) == [f'{queue} (sid "jobs/q")', f'{wide} (sid "wide.*")']
    for _ in range(2):
        publish(publisher, *["jobs", "wide.one"] * 20)
        assert [msg.sid for msg in received(app, publisher)] == ["jobs/r", "wide.one"] * 20
        assert len(received(member)) == 20
        reload(server, users(app=None))
    subscribe(app, "wide.*")
    publish(app, "wide.two")
    assert subjects(app.take()) == ["wide.two"]


def test_default_permissions_and_allow_responses_follow_a_reload(start, login, reload, errors):
    server = start(config=users(service="allow_responses: true"), monitor=True)
    service, caller = login(server, "service"), login(server, "free")
    service.sub("help")
    reload(server, users("default_permissions: {publish: help}", service="allow_responses: {max: 2}"))
    caller.pub("help", reply="answer")
    publish(caller, "other")
    assert errors(caller) == no_publish("other")
    publish(service, *[service.next().reply] * 3)
    assert errors(service) == no_publish("answer")
    caller.pub("help", reply="answer")
    service.next()
    reload(server, users(service="publish: nothing"))
    publish(service, "answer")
    assert errors(service) == no_publish("answer")


def test_lowered_account_limits_bind_new_connections(start, login, reload, errors):
    server = start(config=accounts(A=""), monitor=True)
    reload(server, accounts(A="limits: {max_connections: 1, max_subscriptions: 1, max_payload: 10}"))
    client = login(server, "a")
    subscribe(client, "a", "b")
    assert errors(client) == ["maximum subscriptions exceeded"]
    surplus = server.client(handshake=False)
    surplus.connect(user="a", **{"pass": "pw"})
    assert surplus.last_words() == [b"-ERR 'maximum account active connections exceeded'"]
    client.pub("a", "x" * 11)
    assert client.last_words() == [b"-ERR 'Maximum Payload Violation'"]
    reload(server, accounts(A=""))
    for client in [login(server, "a"), login(server, "a")]:
        subscribe(client, "a", "b")
        client.pub("c", "x" * 11)
        assert errors(client) == []


def test_lowered_account_limits_close_live_connections_that_exceed_them(start, login, reload, errors):
    server = start(config=accounts(A="", B="", C=""), monitor=True)
    below, above, large, *crowd = (login(server, name) for name in "aabccc")
    subscribe(below, "1")
    subscribe(above, "1", "2", "3")
    for client in (below, above):
        client.flush()
    limits = {"A": "max_subscriptions: 2", "B": "max_payload: 10", "C": "max_connections: 1"}
    reload(server, accounts(**{name: f"limits: {{{limit}}}" for name, limit in limits.items()}))
    subscribe(below, "2", "3")
    assert errors(below) == ["maximum subscriptions exceeded"]
    assert above.last_words() == [b"-ERR 'maximum subscriptions exceeded'"]
    large.pub("x", "x" * 11)
    assert large.last_words() == [b"-ERR 'Maximum Payload Violation'"]
    for client in crowd:
        client.send("PING\r\n")
    evicted = b"-ERR 'maximum account active connections exceeded'"
    assert sorted(client.control() for client in crowd) == [evicted, evicted, b"PONG"]


def test_a_file_with_one_bad_part_changes_nothing(start, login, admits, errors, received):
    server = start(config=accounts(A="exports: [{stream: e}]", B=imports(imported("stream", "A", "e"))))
    a, b = login(server, "a"), login(server, "b")
    b.sub(">")
    changed = f"users: [{user('a', 'publish: nothing')}, {user('new')}]\n"
    broken = [
        accounts(A=changed, B=imports(imported("stream", "A", "e"))),
        accounts(A=changed, B=imports(imported("service", "MISSING", "e"))),
        accounts(A=changed, B=f"users: [{user('new')}]"),
        accounts(A=changed + 'mappings { "e.*": "f.{{wildcard(2)}}" }', B=""),
        accounts(A=changed, B=f"users: [{user('b', 'publish: a..b')}]"),
        accounts(A=changed, B="") + "no_auth_user: missing",
    ]
    for count, config in enumerate(broken, 1):
        (server.folder / "server.conf").write_text(config)
        server.send_signal(signal.SIGHUP)
        eventually(lambda count=count: server.log.count("Failed to reload") == count)
        publish(a, "e")
        assert (errors(a), subjects(received(b))) == ([], ["e"]), config
        assert not admits(server, "pw", user="new")
