"""Streams that one account exports and others import."""

from access_helpers import (
    accounts,
    imported,
    imports,
    no_responders,
    no_subscription,
    publish,
    subjects,
    subscribe,
    user,
)

EVERYTHING = 'exports: [{stream: ">"}]\n'


def stream(subject, extra="", account="A"):
    return imported("stream", account, subject, extra)


def test_each_form_of_renaming(start, login, received):
    cases = {
        "B": (stream("e.one", "to: uno"), ["uno"]),
        "C": (stream("e.one", 'prefix: "p.q"'), ["p.q.e.one"]),
        "D": (stream("e.>", 'to: "x.y.>"'), ["x.y.one", "x.y.two", "x.y.one.deep"]),
        "E": (stream("e.*", 'to: "x.*"'), ["x.one", "x.two"]),
        "F": (stream("*.*.*", 'to: "$3.$1.$2"'), ["deep.e.one"]),
        "G": (stream("e.*.>", 'to: "x.{{wildcard(1)}}.y.>"'), ["x.one.y.deep"]),
        "H": (stream(">", "prefix: all"), ["all.e", "all.e.one", "all.e.two", "all.e.one.deep"]),
    }
    server = start(config=accounts(A=EVERYTHING, **{name: imports(entry) for name, (entry, _) in cases.items()}))
    clients = {name: login(server, name.lower()) for name in cases}
    for client in clients.values():
        client.sub(">")
    publisher = login(server, "a")
    publish(publisher, "e", "e.one", "e.two", "e.one.deep")
    assert {name: subjects(received(client, publisher)) for name, client in clients.items()} == {
        name: expected for name, (_, expected) in cases.items()
    }


def test_a_subscription_gets_what_it_shares_with_the_import_and_no_more(start, login, received):
    server = start(config=accounts(A=EVERYTHING, B=imports(stream("e.*.x", "prefix: p"))))
    publisher, client = login(server, "a"), login(server, "b")
    both, one = ["p.e.1.x", "p.e.2.x"], ["p.e.1.x"]
    expected = {
        ">": both,
        "p.>": both,
        "*.*.*.*": both,
        "p.e.*.x": both,
        "p.e.1.x": one,
        "p.*.1.>": one,
        "*.e.1.*": one,
    }
    subscribe(client, *expected, "e.>", "p.e.1.y", "p.e.*", "p.e.1.x.>")
    client.flush()
    publish(publisher, "e.1.x", "e.2.x", "e.1.y", "f.1.x", "e.1.x.y", "p.e.1.x")
    got = {}
    for msg in received(client, publisher):
        got.setdefault(msg.sid, []).append(msg.subject)
    assert got == expected


def test_headers_and_the_reply_subject_cross_unchanged_but_no_answer_comes_back(start, login, received):
    server = start(config=accounts(A="exports: [{stream: e}]", B=imports(stream("e", "prefix: p"))))
    publisher, client, plain = (
        login(server, "a"),
        login(server, "b"),
        login(server, "b", headers=False, no_responders=False),
    )
    assert no_responders(publisher.request("e"))
    publisher.sub("back")
    client.sub("p.e")
    plain.sub("p.e")
    publisher.pub("e", "body", "back", {"K": "v"})
    msg = client.next()
    assert (msg.reply, msg.headers, msg.data) == ("back", {"K": "v"}, b"body")
    assert [(msg.raw_headers, msg.data) for msg in received(plain, publisher)] == [(b"", b"body")]
    client.pub("back")
    assert received(publisher, client) == []


def test_a_private_export_reaches_only_the_accounts_it_lists(start, login, check, received):
    exports = 'exports: [{stream: "open.>"}, {stream: "own.*", accounts: [B]}, {service: svc}]'
    server = start(config=accounts(A=exports, B=imports(stream("own.b")), C=imports(stream("open.c.>"))))
    a, b, c = (login(server, name) for name in "abc")
    b.sub(">")
    c.sub(">")
    publish(a, "own.b", "own.c", "open.b.1", "open.c.1")
    assert (subjects(received(b, a)), subjects(received(c))) == (["own.b"], ["open.c.1"])
    for subject in ["own.b", ">", "*.x", "svc"]:
        assert check(accounts(A=exports, B="", C=imports(stream(subject))))[0] == 1, subject


def test_account_token_position_ties_a_token_to_the_importers_name(start, login, check, received):
    exports = 'exports: [{stream: "e.*.>", account_token_position: 2}, {service: "s.*", account_token_position: 2}]'
    server = start(config=accounts(A=exports, B=imports(stream("e.B.>"), imported("service", "A", "s.B", "to: s"))))
    a, b = login(server, "a"), login(server, "b")
    a.sub("s.*")
    b.sub("e.>")
    publish(a, "e.B.1", "e.C.1")
    publish(b, "s", "s.C")
    assert (subjects(received(b, a)), subjects(received(a))) == (["e.B.1"], ["s.B"])
    for entry in [stream("e.C.>"), stream("e.*.>"), imported("service", "A", "s.C"), imported("service", "A", "s.*")]:
        assert check(accounts(A=exports, B=imports(entry)))[0] == 1, entry


def test_an_imported_stream_is_not_exported_onwards(start, login, received):
    server = start(
        config=accounts(
            A="exports: [{stream: e}]",
            B='exports: [{stream: "b.>"}]\n' + imports(stream("e", "prefix: b")),
            C=imports(stream("b.>", "prefix: c", account="B")),
        )
    )
    a, b, c = (login(server, name, echo=False) for name in "abc")
    b.sub(">")
    c.sub(">")
    publish(a, "e")
    publish(b, "b.own")
    assert (subjects(received(b, a)), subjects(received(c))) == (["b.e"], ["c.b.own"])


def test_overlapping_imports_each_deliver_a_copy(start, login, received):
    entries = [stream("e.*"), stream("e.1"), stream("e.>", "prefix: p"), stream("e.*", account="C")]
    server = start(config=accounts(A=EVERYTHING, C=EVERYTHING, B=imports(*entries)))
    a, b, c = (login(server, name) for name in "abc")
    b.sub(">")
    publish(a, "e.1", "e.2")
    assert sorted(subjects(received(b, a))) == ["e.1", "e.1", "e.2", "p.e.1", "p.e.2"]
    publish(c, "e.1")
    assert subjects(received(b, c)) == ["e.1"]


def test_a_queue_group_in_an_importing_account_gets_each_message_once(start, login, received):
    wish = imports(stream("e.*", "prefix: p"))
    server = start(config=accounts(A=EVERYTHING, B=wish, C=wish))
    publisher, first, second, other = (login(server, name) for name in "abbc")
    first.sub("p.e.*", "q")
    second.sub("p.e.*", "q")
    other.sub("p.>", "r")
    sent = [f"e.{number:02}" for number in range(60)]
    publish(publisher, *sent)
    expected = [f"p.{subject}" for subject in sent]
    assert sorted(subjects(received(first, publisher) + received(second))) == expected
    assert subjects(received(other)) == expected


def test_unsubscribing_ends_imported_deliveries_and_echo_does_not_hold_them_back(start, login, received):
    server = start(config=accounts(A=EVERYTHING, B=imports(stream("e.*"))))
    publisher, client = login(server, "a", echo=False), login(server, "b", echo=False)
    client.send("SUB e.2 kept\r\nSUB e.* gone\r\n")
    client.flush()
    publish(publisher, "e.1")
    assert [msg.sid for msg in received(client, publisher)] == ["gone"]
    client.send("UNSUB gone\r\n")
    publish(client, "e.2")
    client.flush()
    publish(publisher, "e.2", "e.3")
    assert [(msg.sid, msg.subject) for msg in received(client, publisher)] == [("kept", "e.2")]
    assert no_responders(publisher.request("e.4"))


def test_subscribe_permissions_are_about_the_subject_in_the_importing_account(start, login, errors, received):
    reader = user("b", 'subscribe: {allow: "p.>", deny: ["p.e.secret"]}')
    server = start(config=accounts(A=EVERYTHING, B=f"users: [{reader}]\n" + imports(stream("e.*", "prefix: p"))))
    publisher, client = login(server, "a"), login(server, "b")
    subscribe(client, "p.>", "e.*", "p.e.secret")
    assert errors(client) == no_subscription("e.*", "p.e.secret")
    publish(publisher, "e.open", "e.secret")
    assert subjects(received(client, publisher)) == ["p.e.open"]


def test_one_publishers_order_holds_across_imports(start, login, received):
    entries = [stream("e.*", "prefix: p"), stream("f.*", 'to: "g.$1"')]
    server = start(config=accounts(A=EVERYTHING, B=imports(*entries)))
    publisher, *clients = (login(server, name) for name in "abbb")
    for client in clients:
        client.sub(">")
    publish(publisher, *(f"{'ef'[number % 2]}.{number}" for number in range(1000)))
    for client in clients:
        assert subjects(received(client, publisher)) == [f"{['p.e', 'g'][n % 2]}.{n}" for n in range(1000)]
