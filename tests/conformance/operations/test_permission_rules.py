"""The corners of permissions: overlaps, queue groups, literal wildcards, replies and defaults."""

import time

from access_helpers import (
    accounts,
    no_publish,
    no_responders,
    no_subscription,
    publish,
    subjects,
    subscribe,
    user,
    users,
)
from jetstream_helpers import Stream, ok


def test_publish_rules_in_each_of_their_forms(start, login, errors, received):
    tried = ["a", "a.b", "a.b.c", "A.b", "ab", "b"]
    cases = {
        "string": ('publish: "a.*"', ["a.b"]),
        "array": ('publish: ["a.>", b]', ["a.b", "a.b.c", "b"]),
        "short": ("pub: a", ["a"]),
        "deny": ('publish: {deny: ["a.>", b]}', ["a", "A.b", "ab"]),
        "denywins": ('publish: {allow: "a.b", deny: "*.*"}', []),
        "hole": ('publish: {allow: ">", deny: "*.b"}', ["a", "a.b.c", "ab", "b"]),
        "nothing": ('publish: {deny: ">"}', []),
        "unrelated": ("subscribe: a", tried),
        "blank": ("", tried),
        "emptymap": ("publish: {}", tried),
        "emptydeny": ("publish: {deny: []}", tried),
    }
    server = start(config=users(**{name: rules for name, (rules, _) in cases.items()}))
    watcher = login(server, "free")
    watcher.sub(">")
    for name, (_, allowed) in cases.items():
        client = login(server, name)
        # The second round meets whatever the first one cached.
        publish(client, *tried, *tried)
        assert errors(client) == no_publish(*(subject for subject in tried if subject not in allowed)) * 2, name
        assert subjects(received(watcher)) == allowed * 2, name


def test_an_empty_allow_list_restricts_nothing(start, login, errors):
    server = start(
        config=users(bare="publish: [], subscribe: []", inner="publish: {allow: []}, subscribe: {allow: []}")
    )
    for name in ["bare", "inner"]:
        client = login(server, name)
        subscribe(client, "a")
        publish(client, "a")
        assert errors(client) == [], name
        assert subjects(client.take()) == ["a"]


def test_verdicts_stay_right_over_more_subjects_than_a_cache_holds(start, login, errors, received):
    server = start(config=users(app='publish: {deny: "*.odd"}', reader='subscribe: {deny: "*.odd"}'))
    app, reader, free = (login(server, name) for name in ["app", "reader", "free"])
    tried = [f"{number}.{'odd' if number % 2 else 'even'}" for number in range(600)] * 2
    reader.sub(">")
    publish(app, *tried)
    assert errors(app) == no_publish(*tried[1::2])
    publish(free, *tried)
    assert subjects(received(reader, free)) == tried[::2] * 2


def test_a_published_wildcard_token_is_only_text(start, login, errors, received):
    server = start(config=users(narrow='publish: ["a.b", "c.*"]', barred='publish: {deny: ["a.b", "c.*"]}'))
    narrow, barred, watcher = (login(server, name, pedantic=False) for name in ["narrow", "barred", "free"])
    subscribe(watcher, "a.b", "*.*")
    watcher.flush()
    publish(narrow, "a.*", "a.>", ">", "c.*", "c.>")
    assert errors(narrow) == no_publish("a.*", "a.>", ">")
    publish(barred, "a.*", "a.>", "c.*", "c.>")
    assert errors(barred) == no_publish("c.*", "c.>")
    assert [(msg.subject, msg.sid) for msg in received(watcher)] == [(s, "*.*") for s in ["c.*", "c.>", "a.*", "a.>"]]


def test_subscribe_rules_for_subjects_and_queue_groups(start, login, errors):
    cases = {
        "tail": ('subscribe: "a.>"', ["a.b", "a.*", "a.>", "a.*.c", "a.b q"], ["a", "*.b", ">", "b q"]),
        "star": ('sub: "a.*"', ["a.b", "a.*"], ["a.b.c", "*.*", "a.*.>"]),
        "denied": ('subscribe: {deny: "a.*"}', ["a", "a.b.c", "*.b", ">", "> q"], ["a.b", "a.*", "a.b q"]),
        "nothing": ('subscribe: {deny: ">"}', [], ["a", "*", ">", "a q", "_INBOX.x"]),
        "queue": ('subscribe: "a.* q"', ["a.b q", "a.* q"], ["a.b", "a.b r", "a.b q.x", "b q"]),
        "anyqueue": ('subscribe: ["a >", "b *"]', ["a q", "a q.r", "b q"], ["a", "b", "b q.r"]),
        "narrowed": ('subscribe: ["a", "a q", "b"]', ["a", "a q", "b r"], ["a r"]),
        "noqueue": ('subscribe: {deny: ["a q", "> *.prod"]}', ["a", "a r", "b q", "b prod"], ["a q", "b eu.prod"]),
        "plaindeny": ('subscribe: {allow: "a q", deny: "a"}', [], ["a", "a q"]),
    }
    server = start(config=users(**{name: rules for name, (rules, _, _) in cases.items()}))
    for name, (_, allowed, refused) in cases.items():
        client = login(server, name)
        subscribe(client, *allowed, *refused)
        assert errors(client) == no_subscription(*refused), name


def test_a_denied_message_is_not_delivered_counted_or_answered(start, login, received):
    server = start(config=users(reader='subscribe: {deny: "a.secret"}'))
    reader, free = login(server, "reader"), login(server, "free")
    reader.send("SUB a.* 1\r\nUNSUB 1 2\r\n")
    reader.flush()
    assert no_responders(free.request("a.secret"))
    publish(reader, "a.secret")
    reader.flush()
    publish(free, "a.secret", "a.1", "a.secret", "a.2", "a.3")
    assert subjects(received(reader, free)) == ["a.1", "a.2"]


def test_a_queue_message_goes_to_a_member_that_may_have_it(start, login, received):
    server = start(config=users(plain='subscribe: {deny: "a.secret"}', queued='subscribe: {deny: "a.secret q"}'))
    plain, queued, member, publisher = (login(server, name) for name in ["plain", "queued", "free", "free"])
    plain.sub("a.*", "q")
    queued.sub("a.*", "q")
    assert no_responders(publisher.request("a.secret"))
    member.sub("a.*", "q")
    outside = [queued.sub("a.*"), queued.sub("a.*", "other")]
    publish(publisher, *["a.secret"] * 40)
    assert (len(received(member, publisher)), received(plain)) == (40, [])
    assert sorted(msg.sid for msg in received(queued)) == sorted(outside * 40)
    publish(publisher, *["a.open"] * 40)
    shares = [msg for each in (plain, queued, member) for msg in received(each, publisher) if msg.sid not in outside]
    assert len(shares) == 40


def test_a_subscribe_deny_filters_jetstream_deliveries_by_their_stored_subject(start, login):
    server = start(config=users(reader='subscribe: {deny: "s.secret"}'), jetstream=True)
    owner, reader = Stream(login(server, "free")), login(server, "reader")
    ok(owner.create(subjects=["s.*"], storage="memory"))
    owner.fill("s.open", "s.secret", "s.last")
    # nats-server starts to filter a connection once one of its wildcards overlaps a deny.
    reader.sub("s.*")
    sid = reader.sub("to.reader")
    owner.consumer("PUSH", deliver_subject="to.reader", ack_policy="none")
    assert [reader.next(sid).subject for _ in range(2)] == ["s.open", "s.last"]


def test_jetstream_requests_and_acks_need_publish_permission(start, login, errors):
    rules = 'publish: ["s.open", "$JS.API.CONSUMER.MSG.NEXT.S.C"]'
    server = start(config=users(app=rules), jetstream=True)
    owner, app = Stream(login(server, "free")), login(server, "app")
    ok(owner.create(subjects=["s.*"], storage="memory"))
    consumer = owner.consumer()
    ok(Stream(app).publish("s.open"))
    delivery = app.request(consumer.next_subject, "1")
    refused = ["s.secret", "$JS.API.STREAM.DELETE.S", delivery.reply]
    publish(app, *refused)
    assert errors(app) == no_publish(*refused)
    assert (owner.state("messages"), consumer.info("num_ack_pending")) == (1, 1)


def test_a_reply_subject_needs_no_permission_but_some_are_reserved(start, login, errors, received):
    server = start(config=users(app="publish: ask, subscribe: inbox"))
    app, free = login(server, "app"), login(server, "free")
    free.sub("ask")
    app.sub("inbox")
    app.pub("ask", reply="anywhere")
    app.pub("other", reply="inbox")
    assert errors(app) == no_publish("other")
    assert ([msg.reply for msg in received(free)], app.take()) == (["anywhere"], [])
    reserved = ["_R_.x", "$JS.ACK.S.C.1.1.1.1.0", "_GR_.abcdef.abcdef.x"]
    for client in (app, free):
        for reply in reserved:
            client.pub("ask", reply=reply)
        assert errors(client) == [f'Permissions Violation for Publish with Reply of "{reply}"' for reply in reserved]
    assert received(free) == []
    publish(free, "$NRG.x", "_GR_.abcdef.abcdef.x")
    subscribe(free, "a _sys_")
    assert errors(free) == no_publish("$NRG.x", "_GR_.abcdef.abcdef.x") + no_subscription("a _sys_")


def test_a_verbose_client_gets_an_error_in_place_of_ok_with_the_subject_escaped(start, login, errors):
    client = login(start(config=users(app="publish: a, subscribe: a")), "app")
    client.connect(verbose=True, user="app", **{"pass": "pw"})
    client.send("PUB a 0\r\n\r\nPUB b 3\r\nabc\r\nSUB a 1\r\nSUB b 2\r\nUNSUB 2\r\n")
    client.pub("b", "x", headers={"K": "v"})
    assert errors(client) == ["+OK", "+OK", *no_publish("b"), "+OK", *no_subscription("b"), "+OK", *no_publish("b")]
    client.send(b'PUB q"\\\x01\xc3\xa9\xff 0\r\n\r\n')
    assert errors(client) == no_publish('q\\"\\\\\\x01é\\xff')


def test_allow_responses_counts_replies_per_request_and_per_connection(start, login, errors, received):
    server = start(
        config=users(
            three="allow_responses: {max: 3}",
            endless="allow_responses: {max: -1}",
            listed="publish: {allow: log, deny: barred}, allow_responses: true",
            onlydeny="publish: {deny: barred}, allow_responses: true",
            disabled="allow_responses: false",
        )
    )
    caller = login(server, "free")
    caller.sub("answer")

    def asked(name, reply="answer"):
        service = login(server, name)
        service.send("SUB help q 1\r\nUNSUB 1 1\r\n")
        service.flush()
        caller.pub("help", reply=reply)
        assert service.next().reply == reply
        return service

    three, sibling = asked("three"), login(server, "three")
    publish(sibling, "answer")
    assert errors(sibling) == no_publish("answer")
    publish(three, *["answer"] * 5)
    assert (errors(three), len(received(caller))) == (no_publish("answer", "answer"), 3)
    three.sub("again")
    caller.pub("again", reply="answer")
    three.next()
    publish(three, *["answer"] * 4)
    assert (errors(three), len(received(caller))) == (no_publish("answer"), 3)

    endless = asked("endless")
    publish(endless, *["answer"] * 50, "other")
    assert (errors(endless), len(received(caller))) == (no_publish("other"), 50)

    listed = asked("listed", reply="log")
    publish(listed, "log", "log", "other")
    assert errors(listed) == no_publish("other")

    # A request opens even a subject that is denied, and the implied allow list closes all the rest.
    onlydeny = asked("onlydeny", reply="barred")
    publish(onlydeny, "barred", "barred", "other")
    assert errors(onlydeny) == no_publish("barred", "other")

    disabled = login(server, "disabled")
    publish(disabled, "other")
    assert errors(disabled) == []


def test_the_right_to_respond_expires_and_a_filtered_request_grants_none(start, login, errors):
    rules = 'subscribe: {deny: "help.secret"}, allow_responses: true'
    server = start(config=users(brief='allow_responses: {max: 5, expires: "50ms"}', filtered=rules))
    brief, filtered, caller = (login(server, name) for name in ["brief", "filtered", "free"])
    brief.sub("help.*")
    filtered.sub("help.*")
    caller.pub("help.secret", reply="answer")
    caller.flush()
    assert len(brief.take()) == 1
    time.sleep(0.15)
    for service in (brief, filtered):
        publish(service, "answer")
        assert errors(service) == no_publish("answer")


def test_default_permissions_stay_within_their_block(start, login, nkey, errors):
    key = nkey()
    listed = f"{user('a')}, {user('own', 'subscribe: x')}, {user('blank', '')}, {{nkey: {key.public}}}"
    server = start(
        config=users("default_permissions: {publish: global}")
        + accounts(A=f"default_permissions: {{publish: account}}\nusers: [{listed}]", B="")
    )
    signed = server.client(handshake=False)
    signed.connect(nkey=key.public, sig=key.sign(signed.info["nonce"]))
    clients = {name: login(server, name) for name in ["free", "a", "own", "blank", "b"]} | {"nkey": signed}
    refused = {"free": ["account"], "a": ["global"], "nkey": ["global"]}
    for name, client in clients.items():
        publish(client, "global", "account")
        assert errors(client) == no_publish(*refused.get(name, [])), name
