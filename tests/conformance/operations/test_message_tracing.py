"""Reports on the way that one message took, asked for in its headers."""

from access_helpers import accounts, imported, imports, no_publish, subjects, users
from jetstream_helpers import Stream, ok

TRACED = {"Nats-Trace-Dest": "trace"}
DRY_RUN = TRACED | {"Nats-Trace-Only": "true"}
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
