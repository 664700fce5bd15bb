"""What a reload does to live subscriptions and requests when imports, exports or mappings change."""

from access_helpers import accounts, imported, imports, no_responders, publish, subjects, subscribe, users

# Enough publishes on one subject for any cache of routes to hold it.
OFTEN = 200
HELP = accounts(A="exports: [{service: help}]", B=imports(imported("service", "A", "help")))


def test_a_stream_import_is_added_renamed_moved_and_removed_under_live_subscriptions(start, login, reload, received):
    def config(*entries):
        return accounts(A="exports: [{stream: e}]", C="exports: [{stream: e}]", B=imports(*entries))

    server = start(config=config(), monitor=True)
    a, b, c = (login(server, name) for name in "abc")
    subscribe(b, ">", "> q")
    b.flush()
    for entries, expected in [
        ([], []),
        ([imported("stream", "A", "e")], [("e", b"a")]),
        ([imported("stream", "A", "e")], [("e", b"a")]),
        ([imported("stream", "A", "e", "prefix: p")], [("p.e", b"a")]),
        ([imported("stream", "C", "e", "prefix: p")], [("p.e", b"c")]),
        ([], []),
    ]:
        reload(server, config(*entries))
        for _ in range(OFTEN):
            a.pub("e", "a")
            c.pub("e", "c")
        assert [(msg.subject, msg.data) for msg in received(b, a, c)] == expected * 2 * OFTEN, entries


def test_a_service_import_is_added_renamed_moved_and_removed(start, login, reload, received):
    def config(*entries):
        return accounts(A='exports: [{service: "s.*"}]', C='exports: [{service: "s.*"}]', B=imports(*entries))

    server = start(config=config(), monitor=True)
    a, b, c = (login(server, name) for name in "abc")
    a.sub("s.*")
    c.sub("s.*")
    for target, expected in [
        (None, [[], []]),
        (("A", "s.1"), [["s.1"], []]),
        (("A", "s.1"), [["s.1"], []]),
        (("A", "s.2"), [["s.2"], []]),
        (("C", "s.2"), [[], ["s.2"]]),
        (None, [[], []]),
    ]:
        reload(server, config(imported("service", *target, "to: ask")) if target else config())
        publish(b, *["ask"] * OFTEN)
        assert [subjects(received(each, b)) for each in (a, c)] == [each * OFTEN for each in expected], target
    assert no_responders(b.request("ask"))


def test_removing_an_exporting_account_leaves_its_importers_running(start, login, reload, received):
    wishes = imports(imported("stream", "A", "e"), imported("service", "A", "help"))
    shared = accounts(A="exports: [{stream: e}, {service: help}]", B=wishes)
    server = start(config=shared, monitor=True)
    a, b = login(server, "a"), login(server, "b")
    a.sub("help")
    b.sub("e")
    publish(b, *["help"] * OFTEN)
    assert len(received(a, b)) == OFTEN
    reload(server, accounts(B=""))
    assert a.closed()
    assert no_responders(b.request("help"))
    reload(server, accounts(A="", B=""))
    a = login(server, "a")
    a.sub("help")
    publish(a, "e")
    assert received(b, a) == [] and no_responders(b.request("help"))
    reload(server, shared)
    publish(a, "e")
    publish(b, "help")
    assert (subjects(received(b, a)), subjects(received(a))) == (["e"], ["help"])


def test_a_request_in_flight_is_answered_once_after_a_reload(start, login, reload, received):
    server = start(config=HELP, monitor=True)
    responder, caller = login(server, "a"), login(server, "b")
    responder.sub("help")
    caller.sub("mine.*")
    caller.pub("help", reply="mine.before")
    before = responder.next().reply
    reload(server, HELP + users())
    caller.pub("help", reply="mine.after")
    after = responder.next().reply
    publish(responder, before, after, before, after)
    assert subjects(received(caller, responder)) == ["mine.before", "mine.after"]


def test_share_and_the_response_type_follow_a_reload(start, login, reload, received):
    server = start(config=HELP, monitor=True)
    responder, caller = login(server, "a"), login(server, "b")
    responder.sub("help")
    caller.sub("mine")
    wish = imports(imported("service", "A", "help", "share: true"))
    generous = accounts(A="exports: [{service: help, response_type: stream}]", B=wish)
    for config, shared, replies in [(generous, True, 3), (HELP, False, 1)]:
        reload(server, config)
        caller.pub("help", reply="mine")
        request = responder.next()
        assert ('"user"' in request.headers["Nats-Request-Info"]) == shared
        for _ in range(3):
            responder.pub(request.reply, "x")
        assert len(received(caller, responder)) == replies


def test_mappings_are_added_changed_and_removed_for_subjects_in_heavy_use(start, login, reload):
    def config(rules):
        return accounts(A=rules) + users() + rules

    server = start(config=config(""), monitor=True)
    clients = [login(server, "a"), login(server, "free")]
    for client in clients:
        client.sub(">")
    for rules, expected in [
        ("", "a.x"),
        ('mappings { "a.x": b }', "b"),
        ('mappings { "a.x": c }', "c"),
        ('mappings { "a.*": "d.$1" }', "d.x"),
        ("mappings { other: e }", "a.x"),
    ]:
        reload(server, config(rules))
        for client in clients:
            publish(client, *["a.x"] * OFTEN)
            assert subjects(client.take()) == [expected] * OFTEN, rules


def test_traffic_within_an_account_loses_nothing_during_reloads(start, login, reload, received):
    server = start(config=HELP, monitor=True)
    publisher, subscriber = login(server, "a"), login(server, "a")
    subscriber.sub("n.*")
    sent = [f"n.{number}" for number in range(6000)]
    for turn in range(3):
        publish(publisher, *sent[2000 * turn : 2000 * (turn + 1)])
        reload(server, HELP + users(**{f"user{turn}": None}))
    assert subjects(received(subscriber, publisher)) == sent
