"""Reports on the way that one message took, asked for in its headers."""

import gzip
import json

from access_helpers import accounts, imported, imports, no_publish, no_responders, subjects, users
from jetstream_helpers import Stream, ok, stored_headers

TRACED = {"Nats-Trace-Dest": "trace"}
DRY_RUN = TRACED | {"Nats-Trace-Only": "true"}
DISABLED = {"Nats-Trace-Dest": "trace disabled"}
PARENT = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-"


def listener(client):
    client.sub("trace")
    return client


def steps(report):
    """A report's events without their timestamps and connection ids."""
    assert all(event["ts"] for event in report["events"])
    return [{key: value for key, value in event.items() if key not in ("ts", "cid")} for event in report["events"]]


def ingress(subject, account="$G", **fields):
    return {"type": "in", "kind": 0, "acc": account, "subj": subject} | fields


def egress(subscription, **fields):
    return {"type": "eg", "kind": 0, "sub": subscription} | fields


def unordered(events):
    return sorted(sorted(event.items()) for event in events)


def test_a_report_names_the_publisher_the_mapping_and_each_subscription(start, received):
    server = start(config="server_name: one\nmappings { old: a.b }")
    tracer, publisher, subscriber = listener(server.client()), server.client(name="pub"), server.client(name="sub")
    subscriber.sub("a.*")
    subscriber.sub("a.b", "q")
    for headers, copies in [(TRACED, 2), (DRY_RUN, 0)]:
        publisher.pub("old", "body", headers=headers | {"K": "v"})
        report = tracer.next().json()
        assert (report["server"]["name"], report["server"]["id"]) == ("one", publisher.info["server_id"])
        assert report["request"]["header"] == {name: [value] for name, value in (headers | {"K": "v"}).items()}
        assert report["request"]["msgsize"] == 22 + sum(len(name + value) + 4 for name, value in headers.items())
        assert steps(report) == [
            ingress("old", name="pub"),
            {"type": "sm", "to": "a.b"},
            egress("a.*", name="sub"),
            egress("a.b", name="sub", queue="q"),
        ]
        cids = [client.info["client_id"] for client in (publisher, subscriber, subscriber)]
        assert [event["cid"] for event in report["events"] if "cid" in event] == cids
        delivered = received(subscriber, publisher)
        assert [(msg.headers, msg.data) for msg in delivered] == [(TRACED | {"K": "v"}, b"body")] * copies


def test_trace_only_needs_a_true_value_and_a_destination(server):
    tracer, client = listener(server.client()), server.client()
    client.sub("a")
    for value, copies in [("1", 0), ("ON", 0), ("True", 0), ("false", 1), ("yes", 1)]:
        client.pub("a", headers=TRACED | {"Nats-Trace-Only": value})
        assert (len(client.take()), steps(tracer.next().json())) == (copies, [ingress("a"), egress("a")]), value
    client.pub("a", headers={"Nats-Trace-Only": "true"})
    assert subjects(client.take()) == ["a"]
    client.pub("nobody", headers=TRACED)
    assert steps(tracer.next().json()) == [ingress("nobody")]


def test_a_report_says_why_a_message_was_held_back(start, login, errors):
    server = start(config=users(app="publish: {deny: barred}", reader="subscribe: {deny: a.secret}"))
    tracer, app, reader = listener(login(server, "free")), login(server, "app", echo=False), login(server, "reader")
    app.sub("a.secret")
    reader.sub("a.*")
    app.pub("a.secret", headers=TRACED)
    assert unordered(steps(tracer.next().json())) == unordered(
        [
            ingress("a.secret"),
            egress("a.secret", error="Not delivered because of no echo"),
            egress("a.*", error="Not delivered because subscription denies this subject"),
        ]
    )
    app.pub("barred", headers=TRACED)
    assert errors(app) == no_publish("barred")
    assert steps(tracer.next().json()) == [ingress("barred", error=no_publish("barred")[0])]


def test_the_destination_needs_publish_permission(start, login, errors, received):
    server = start(config=users(app="publish: a"))
    watcher, app = login(server, "free"), login(server, "app")
    watcher.sub("*")
    app.pub("a", headers=TRACED)
    assert errors(app) == no_publish("trace")
    assert received(watcher) == []


def test_a_report_follows_an_import_only_with_allow_trace(start, login, received):
    server = start(
        config=accounts(
            A="exports: [{stream: e}]\n"
            + imports(imported("service", "B", "s.open", "to: open"), imported("service", "B", "s.shut", "to: shut")),
            B="exports: [{service: s.open, allow_trace: true}, {service: s.shut}]\n"
            + imports(imported("stream", "A", "e", "prefix: b, allow_trace: true")),
            C=imports(imported("stream", "A", "e", "prefix: c")),
        )
    )
    tracer, a, b, c = listener(login(server, "a")), login(server, "a"), login(server, "b"), login(server, "c")
    b.sub("s.*")
    b.sub("b.e")
    c.sub("*.*")
    # Behind a stream import, a subscription is named by its subject in the exporting account.
    expected = {
        "open": [{"type": "si", "acc": "B", "from": "open", "to": "s.open"}, egress("s.*", acc="B")],
        "shut": [{"type": "si", "acc": "B", "from": "shut", "to": "s.shut"}],
        "e": [{"type": "se", "acc": "B", "to": "b.e"}, egress("e", acc="B"), {"type": "se", "acc": "C", "to": "c.e"}],
    }
    for headers, copies in [(DRY_RUN, 0), (TRACED, 1)]:
        for subject, events in expected.items():
            a.pub(subject, headers=headers)
            assert unordered(steps(tracer.next().json())) == unordered([ingress(subject, "A"), *events]), subject
        assert subjects(received(b, a)) == ["s.open", "s.shut", "b.e"] * copies
        assert subjects(received(c)) == ["c.e"] * copies


def test_an_account_destination_traces_messages_with_a_sampled_traceparent(start, login):
    server = start(config=accounts(A='msg_trace: {dest: trace, sampling: "100%"}', B="trace_dest: trace"))
    for name in "ab":
        tracer, client = listener(login(server, name)), login(server, name)
        client.sub("a")
        client.pub("unsampled", headers={"traceparent": PARENT + "00"})
        client.pub("a", headers={"traceparent": PARENT + "01", "Nats-Trace-Only": "true"})
        report = tracer.next().json()
        assert steps(report) == [ingress("a", name.upper()), egress("a")]
        assert report["request"]["header"]["traceparent"] == [PARENT + "01"]
        assert subjects(client.take()) == ["a"]


def test_a_report_names_the_stream_and_a_dry_run_stores_nothing(js):
    tracer, handle = listener(js.client()), Stream(js.client())
    ok(handle.create(subjects=["s"], storage="memory"))
    for headers, stored in [(DRY_RUN, 0), (TRACED, 1)]:
        handle.client.pub("s", "x", headers=headers)
        assert steps(tracer.next().json()) == [ingress("s"), {"type": "js", "stream": "S", "subject": "s"}]
        assert handle.state("messages") == stored


def test_a_report_names_the_queue_member_that_got_the_message(server, received):
    tracer, publisher = listener(server.client()), server.client()
    members = {client.info["client_id"]: client for client in (server.client() for _ in range(5))}
    for member in members.values():
        member.sub("a", "q")
    named = {cid: [] for cid in members}
    for number in range(40):
        publisher.pub("a", str(number), headers=TRACED)
        _, event = tracer.next().json()["events"]
        named[event["cid"]].append(number)
    assert {cid: [int(msg.data) for msg in received(member, publisher)] for cid, member in members.items()} == named
    assert sum(map(bool, named.values())) > 1


def test_a_dry_run_spends_no_count_and_the_last_message_is_still_reported(server, received):
    tracer, publisher, subscribers = listener(server.client()), server.client(), [server.client() for _ in range(4)]
    for number, subscriber in enumerate(subscribers):
        subscriber.send(f"SUB a 1\r\nUNSUB 1 1\r\nSUB a q{number} 2\r\nUNSUB 2 1\r\n")
        subscriber.flush()
    everyone = [ingress("a"), *[egress("a")] * 4, *(egress("a", queue=f"q{number}") for number in range(4))]
    for headers, expected, copies in [(DRY_RUN, everyone, 0)] * 2 + [(TRACED, everyone, 2), (TRACED, everyone[:1], 0)]:
        publisher.pub("a", headers=headers)
        assert unordered(steps(tracer.next().json())) == unordered(expected)
        assert [len(received(subscriber, publisher)) for subscriber in subscribers] == [copies] * 4


def test_traced_messages_keep_their_order_with_the_rest_whatever_their_size(server, received):
    tracer, publisher, subscribers = listener(server.client()), server.client(), [server.client() for _ in range(4)]
    for subscriber in subscribers:
        subscriber.sub("a")
    bodies = [f"{number:{20_000 if number % 5 == 0 else 1}}".encode() for number in range(60)]
    for number, body in enumerate(bodies):
        publisher.pub("a", body, headers=TRACED if number % 2 else None)
    for subscriber in subscribers:
        assert [msg.data for msg in received(subscriber, publisher)] == bodies
    assert [steps(tracer.next().json()) for _ in range(30)] == [[ingress("a"), *[egress("a")] * 4]] * 30


def test_a_report_says_why_no_member_of_a_group_could_have_the_message(start, login, received):
    server = start(config=users(reader="subscribe: {deny: a.secret}"))
    tracer, app, reader = listener(login(server, "free")), login(server, "free", echo=False), login(server, "reader")
    app.sub("a.*", "own")
    reader.sub("a.*", "barred")
    app.pub("a.secret", headers=TRACED)
    assert unordered(steps(tracer.next().json())) == unordered(
        [
            ingress("a.secret"),
            egress("a.*", queue="own", error="Not delivered because of no echo"),
            egress("a.*", queue="barred", error="Not delivered because subscription denies this subject"),
        ]
    )
    assert received(reader, app) == received(app) == []


def test_a_traced_request_gets_no_responders_only_if_nobody_listens(server, received):
    tracer, client, service = listener(server.client()), server.client(no_responders=True), server.client()
    service.sub("served")
    client.sub("back")
    for headers in (TRACED, DRY_RUN):
        assert no_responders(client.request("nobody", headers=headers))
        client.pub("served", reply="back", headers=headers)
        assert [len(steps(tracer.next().json())) for _ in range(2)] == [1, 2]
        assert received(client, client, service) == []


def test_a_destination_that_is_no_subject_gets_no_report(server, received):
    watcher, client = server.client(), server.client()
    watcher.sub(">")
    for destination in ["t.*", "t..u", "t u", "t\tu", "t\nu", "trace disabled"]:
        client.pub("kept", headers={"Nats-Trace-Dest": destination})
    client.pub("dry", headers=DRY_RUN | {"Nats-Trace-Dest": "t.>"})
    client.pub("last", headers=TRACED)
    assert [watcher.next().subject for _ in range(8)] == ["kept"] * 6 + ["last", "trace"]
    assert received(watcher, client) == []


def test_a_reserved_destination_or_reply_is_refused(server, errors):
    tracer, client = listener(server.client()), server.client()
    client.pub("a", headers={"Nats-Trace-Dest": "$NRG.x"})
    assert errors(client) == no_publish("$NRG.x")
    client.pub("a", reply="$JS.ACK.x", headers=TRACED)
    assert [steps(tracer.next().json())] == [[ingress("a", error=error)] for error in errors(client)]


def test_a_report_comes_in_an_accepted_encoding(server):
    tracer, client = listener(server.client()), server.client()
    for accepted, encoding, decode in [("br, GZIP", "gzip", gzip.decompress), ("br", "identity", bytes)]:
        client.pub("a", headers=TRACED | {"Accept-Encoding": accepted})
        report = tracer.next()
        assert report.headers == {"Content-Encoding": encoding}
        assert steps(json.loads(decode(report.data))) == [ingress("a")]
    client.pub("a", headers=TRACED | {"Accept-Encoding": "gzip, s2"})
    report = tracer.next()
    assert (report.headers, report.data[:10]) == ({"Content-Encoding": "snappy"}, b"\xff\x06\x00\x00sNaPpY")


def test_an_account_traces_only_its_sample(start, login, received):
    server = start(config=accounts(A="msg_trace: {dest: trace, sampling: 50}"))
    tracer, client = listener(login(server, "a")), login(server, "a")
    for _ in range(200):
        client.pub("a", headers={"TraceParent": PARENT + "01"})
    client.pub("last", headers=TRACED)
    assert 50 < len(list(iter(lambda: steps(tracer.next().json()), [ingress("last", "A")]))) < 150


def test_a_subscription_behind_an_import_is_named_by_the_exported_subjects_that_it_hears(start, login):
    server = start(
        config=accounts(
            A='exports: [{stream: "e.>"}]',
            B=imports(imported("stream", "A", "e.>", "prefix: p, allow_trace: true")),
            C=imports(imported("stream", "A", "e.*.*", 'to: "c.$2.$1", allow_trace: true')),
            D=imports(imported("stream", "A", "e.>", "allow_trace: true")),
        )
    )
    tracer, a = listener(login(server, "a")), login(server, "a")
    for account, to, own, exported in [
        ("B", "p.e.x.y", "p.e.x.*", "e.x.*"),
        ("B", "p.e.x.y", ">", "e.>"),
        ("C", "c.y.x", "c.y.*", "e.*.y"),
        ("D", "e.x.y", "e.*.y", "e.*.y"),
    ]:
        subscriber = login(server, account.lower())
        sid = subscriber.sub(own)
        a.pub("e.x.y", headers=DRY_RUN)
        expected = [ingress("e.x.y", "A"), {"type": "se", "acc": account, "to": to}, egress(exported, acc=account)]
        assert steps(tracer.next().json()) == expected
        subscriber.send(f"UNSUB {sid}\r\n")
        subscriber.flush()


def test_a_chain_of_services_is_traced_up_to_the_first_that_forbids_it(start, login, received):
    server = start(
        config=accounts(
            A=imports(imported("service", "B", "s")),
            B="exports: [{service: s, allow_trace: true}]\n" + imports(imported("service", "C", "s")),
            C="exports: [{service: s}]\n" + imports(imported("service", "D", "s")),
            D="exports: [{service: s, allow_trace: true}]",
        )
    )
    tracer, a, c, d = listener(login(server, "a")), login(server, "a"), login(server, "c"), login(server, "d")
    c.sub(">")
    d.sub("s")
    a.sub("back")
    a.pub("s", reply="back", headers=TRACED)
    crossings = [{"type": "si", "acc": account, "from": "s", "to": "s"} for account in "BC"]
    assert steps(tracer.next().json()) == [ingress("s", "A"), *crossings]
    request = d.next()
    assert request.headers.items() >= DISABLED.items()
    d.pub(request.reply, "answer")
    assert a.next().data == b"answer"
    assert "trace" not in subjects(received(c, a, d))


def test_a_traced_response_reaches_the_requester_and_a_dry_run_of_it_does_not(start, login, received):
    server = start(config=accounts(A=imports(imported("service", "B", "s")), B="exports: [{service: s}]"))
    tracer, a, b = listener(login(server, "b")), login(server, "a"), login(server, "b")
    b.sub("s")
    a.sub("back")
    for headers, copies in [(DRY_RUN, 0), (TRACED, 1)]:
        a.pub("s", reply="back")
        b.pub(b.next().reply, "answer", headers=headers)
        assert "eg" not in [event["type"] for event in steps(tracer.next().json())]
        assert [(msg.headers, msg.data) for msg in received(a, b)] == [(DISABLED, b"answer")] * copies


def test_a_report_gives_the_verdict_of_a_stream_on_any_shard(js, received):
    tracer, client = listener(js.client()), js.client()
    client.sub("back")
    for name in "STUV":
        handle = Stream(client, name)
        ok(handle.create(subjects=[name], storage="file"))
        client.pub(name, reply="back", headers=DRY_RUN | {"Nats-Msg-Id": "1"})
        assert steps(tracer.next().json())[1:] == [{"type": "js", "stream": name, "subject": name}]
        assert handle.publish(name, headers=TRACED | {"Nats-Msg-Id": "1"}) == {"stream": name, "seq": 1}
        assert steps(tracer.next().json())[1:] == [{"type": "js", "stream": name, "subject": name}]
        assert stored_headers(handle.messages()[0]) == DISABLED | {"Nats-Msg-Id": "1"}
        for headers in (DRY_RUN, TRACED):
            assert handle.publish(name, headers=headers | {"Nats-Msg-Id": "1"})["duplicate"]
            assert steps(tracer.next().json())[1:] == [{"type": "js", "stream": name, "error": "msgid is duplicate"}]
            assert "error" in handle.publish(name, headers=headers | {"Nats-Expected-Last-Sequence": "7"})
            assert "sequence" in steps(tracer.next().json())[1]["error"]
        assert handle.span() == (1, 1, 1)
    assert received(client) == []


def test_a_report_says_that_an_interest_stream_has_no_consumer(js):
    tracer, handle = listener(js.client()), Stream(js.client())
    ok(handle.create(subjects=["s"], storage="memory", retention="interest"))
    handle.client.pub("s", headers=DRY_RUN)
    assert steps(tracer.next().json())[1:] == [{"type": "js", "stream": "S", "subject": "s", "nointerest": True}]
    assert handle.state("last_seq") == 0


def test_a_dry_run_of_an_api_request_does_nothing(js):
    tracer, handle = listener(js.client()), Stream(js.client())
    ok(handle.create(subjects=["s"], storage="memory"))
    handle.client.pub("$JS.API.STREAM.DELETE.S", reply="back", headers=DRY_RUN)
    assert steps(tracer.next().json())[0] == ingress("$JS.API.STREAM.DELETE.S")
    assert handle.state("messages") == 0
    assert handle.client.request("$JS.API.STREAM.DELETE.S", headers=TRACED).json()["success"]
