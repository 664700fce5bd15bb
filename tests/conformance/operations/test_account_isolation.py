"""Nothing crosses between accounts unless both agree, and each account keeps to its own limits."""

from access_helpers import accounts, imported, imports, no_responders, publish, subjects, subscribe, user, users
from wire import eventually


def test_no_wildcard_queue_group_or_reply_subject_reaches_another_account(start, login, received):
    server = start(config=accounts(A='exports: [{stream: ">"}, {service: ">"}]', B="") + users())
    clients = {name: login(server, name) for name in ["a", "b", "free"]}
    for client in clients.values():
        subscribe(client, ">", "*.*", "x.y", "x.y q", "> r")
        client.flush()
    for name, client in clients.items():
        for _ in range(10):
            client.pub("x.y", name, reply="x.y")
    for name, client in clients.items():
        assert [msg.data.decode() for msg in received(client, *clients.values())] == [name] * 50
    asker = login(server, "a")
    clients["a"].send("UNSUB >\r\nUNSUB >/r\r\n")
    clients["a"].flush()
    assert no_responders(asker.request("nobody"))
    for name in ["b", "free"]:
        assert received(clients[name]) == []


def test_an_accounts_name_in_a_subject_opens_nothing(start, login, received):
    server = start(config=accounts(A="", AB="", B=""))
    a, ab, b = (login(server, name) for name in ["a", "ab", "b"])
    subscribe(a, "Bx", "B.x", "B.>")
    subscribe(b, "A.>", "AB.>")
    for client in (a, b):
        client.flush()
    publish(ab, "x", "x.y", "B.x", "A.x")
    assert received(a, ab) == received(b) == []


def test_a_service_reply_subject_works_only_in_the_exporting_account(start, login, received):
    wish = imports(imported("service", "A", "help"))
    server = start(config=accounts(A="exports: [{service: help}]", B=wish, C=wish, D=""))
    service, caller = login(server, "a"), login(server, "b")
    outsiders = [login(server, name, echo=False) for name in "bcd"]
    service.sub("help")
    caller.sub("mine")
    for outsider in outsiders:
        outsider.sub("_R_.>")
    caller.pub("help", reply="mine")
    reply = service.next().reply
    for outsider in outsiders:
        outsider.pub(reply, "forged")
    for outsider in outsiders[1:]:
        outsider.pub("mine", "forged")
    for guess in ["mine", reply[:-1], reply + "x", reply + ".x", reply.rsplit(".", 1)[0]]:
        service.pub(guess, "guessed")
    assert received(caller, service, *outsiders) == []
    colleague = login(server, "a")
    colleague.pub(reply, "real")
    assert [msg.data for msg in received(caller, colleague)] == [b"real"]
    assert [received(outsider) for outsider in outsiders] == [[], [], []]


def test_max_connections_counts_all_of_an_accounts_users_and_frees_places(start, login):
    server = start(config=accounts(A=f"users: [{user('a')}, {user('other')}]\nlimits: {{max_connections: 2}}", B=""))

    def answer(name, password="pw"):
        client = server.client(handshake=False)
        client.connect(user=name, verbose=True, **{"pass": password})
        line = client.control()
        assert line == b"+OK" or client.closed()
        return line

    assert answer("a", "wrong") == b"-ERR 'Authorization Violation'"
    first, second = login(server, "a"), login(server, "other")
    assert answer("a") == answer("other") == b"-ERR 'maximum account active connections exceeded'"
    assert answer("a", "wrong") == b"-ERR 'Authorization Violation'"
    assert [answer("b") for _ in range(3)] == [b"+OK"] * 3
    first.close()
    eventually(lambda: answer("a") == b"+OK")
    assert answer("a") != b"+OK"
    second.flush()


def test_max_subscriptions_binds_each_connection_of_the_account(start, login, errors):
    config = accounts(A="limits: {max_subscriptions: 2}", B="", C="limits: {max_subs: 9}")
    server = start(config=config + "max_subscriptions: 4")
    for name, limit in [("a", 2), ("a", 2), ("b", 4), ("c", 4)]:
        client = login(server, name)
        subscribe(client, *(f"s{number}" for number in range(limit + 1)))
        assert errors(client) == ["maximum subscriptions exceeded"], name
        client.send("UNSUB s0\r\nSUB again 1\r\n")
        publish(client, "s0", f"s{limit}", "again")
        assert subjects(client.take()) == ["again"]


def test_max_payload_is_the_lower_of_the_accounts_and_the_servers(start, login):
    config = accounts(A="limits: {max_payload: 20}", B="", C="limits: {max_pay: 500}")
    server = start(config=config + "max_payload: 100")
    for name, limit in [("a", 20), ("b", 100), ("c", 100)]:
        client = login(server, name)
        client.pub("x", "x" * limit)
        client.flush()
        assert client.info["max_payload"] == limit
        client.pub("x", "x" * (limit + 1))
        assert client.last_words() == [b"-ERR 'Maximum Payload Violation'"], name
    client = login(server, "a")
    client.pub("x", "x" * 9, headers={})
    assert client.last_words() == [b"-ERR 'Maximum Payload Violation'"]
