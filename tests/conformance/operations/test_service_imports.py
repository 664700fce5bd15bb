"""Services that one account exports and others call."""

import json
import time

import pytest

from access_helpers import accounts, imported, imports, no_publish, no_responders, publish, subjects, user

INFO = "Nats-Request-Info"


def service(subject, extra="", account="A"):
    return imported("service", account, subject, extra)


def request_info(msg):
    assert msg.raw_headers.lower().count(INFO.lower().encode()) == 1
    return json.loads(msg.headers[INFO])


@pytest.fixture
def linked(start, login):
    """`linked(export_fields, import_fields)` gives a responder on "help" in A and a caller in B on "mine.*"."""

    def linked(export="", wish=""):
        server = start(config=accounts(A=f"exports: [{{service: help\n{export}\n}}]", B=imports(service("help", wish))))
        responder = login(server, "a", name="responder")
        caller = login(server, "b", name="caller", lang="py", version="1.2")
        responder.sub("help")
        caller.sub("mine.*")
        return responder, caller

    return linked


def test_each_form_of_renaming(start, login, received):
    entries = [
        service("s.literal", "to: short"),
        service("s.same"),
        service("s.one.*", 'to: "one.*"'),
        service("s.tail.>", 'to: "tail.>"'),
        service("s.swap.*.*", 'to: "swap.$2.$1"'),
        service("s.wild.*"),
    ]
    server = start(config=accounts(A='exports: [{service: "s.>"}]', B=imports(*entries)))
    responder, caller = login(server, "a"), login(server, "b")
    responder.sub(">")
    publish(caller, "short", "s.same", "one.x", "tail.x.y", "swap.x.y", "s.wild.x")
    publish(caller, "s.literal", "s.one.x", "one.x.y", "tail", "s.other")
    expected = ["s.literal", "s.same", "s.one.x", "s.tail.x.y", "s.swap.y.x", "s.wild.x"]
    assert [(msg.subject, msg.reply) for msg in received(responder, caller)] == [(each, None) for each in expected]


def test_replies_find_their_own_requests_in_any_order(linked, received):
    responder, caller = linked()
    for number in range(200):
        caller.pub("help", str(number), f"mine.{number % 100}")
    requests = received(responder, caller)
    assert len({msg.reply for msg in requests}) == 200
    for msg in reversed(requests):
        responder.pub(msg.reply, msg.data, headers={"K": "v"})
    assert [(msg.subject, msg.data, msg.headers) for msg in received(caller, responder)] == [
        (f"mine.{number % 100}", str(number).encode(), {"K": "v"}) for number in reversed(range(200))
    ]


@pytest.mark.parametrize("kind", ["singleton", "stream", "chunked"])
def test_the_response_type_says_how_many_replies_return(linked, received, kind):
    responder, caller = linked(f"response_type: {kind}")
    caller.pub("help", reply="mine.1")
    reply = responder.next().reply
    for data in ["1", "2", "", "after the empty one"]:
        responder.pub(reply, data)
    expected = [b"1"] if kind == "singleton" else [b"1", b"2", b""]
    assert [msg.data for msg in received(caller, responder)] == expected


def test_a_reply_after_the_response_threshold_is_dropped(linked, received):
    responder, caller = linked('response_threshold: "50ms"')
    caller.pub("help", reply="mine.1")
    reply = responder.next().reply
    # Any reply would use the subject up, so its expiry cannot be polled for.
    time.sleep(0.6)
    responder.pub(reply, "late")
    assert received(caller, responder) == []


def test_no_responders_takes_both_accounts_into_account(start, login, received):
    server = start(config=accounts(A='exports: [{service: "s.*"}]', B=imports(service("s.*", 'to: "t.*"'))))
    responder, caller, local = (login(server, name) for name in "abb")
    answer = caller.request("t.x")
    assert no_responders(answer) and answer.headers == {"Nats-Subject": "t.x"}
    caller.sub("mine")
    local.sub("t.*")
    caller.pub("t.x", reply="mine")
    assert caller.take() == []
    responder.sub("s.x")
    caller.pub("t.x", reply="mine")
    assert subjects(received(responder, caller)) == ["s.x"]
    assert [(msg.subject, msg.reply, msg.raw_headers) for msg in received(local)] == [("t.x", "mine", b"")] * 2
    local.send("UNSUB 1000\r\n")
    responder.send("UNSUB 1000\r\n")
    assert received(local, responder) == []
    assert no_responders(caller.request("t.x"))


def test_a_request_reaches_every_subscriber_and_one_queue_member_and_the_first_reply_wins(start, login, received):
    server = start(config=accounts(A="exports: [{service: help}]", B=imports(service("help"))))
    plain, first, second, caller, listener = (login(server, name) for name in "aaabb")
    plain.sub("help")
    first.sub("help", "q")
    second.sub("help", "q")
    listener.sub("mine")
    for _ in range(20):
        caller.pub("help", reply="mine")
    replies = [msg.reply for msg in received(plain, caller)]
    assert sorted(msg.reply for msg in received(first) + received(second)) == sorted(replies)
    # In turn, because nats-server can let two simultaneous replies through.
    for responder in (first, plain, second):
        publish(responder, *replies)
        responder.flush()
    assert len(received(listener)) == len(replies) == 20


def test_a_reply_may_itself_ask_for_a_reply(linked, received):
    responder, caller = linked()
    responder.sub("theirs")
    caller.pub("help", reply="mine.1")
    responder.pub(responder.next().reply, "which?", "theirs")
    question = caller.next()
    assert (question.subject, question.data) == ("mine.1", b"which?") and question.reply.startswith("_R_.")
    caller.pub(question.reply, "this")
    assert [(msg.subject, msg.data) for msg in received(responder, caller)] == [("theirs", b"this")]


def test_a_service_can_be_exported_onwards(start, login, received):
    server = start(
        config=accounts(
            A='exports: [{service: "a.*"}]',
            B='exports: [{service: "b.*"}]\n' + imports(service("a.*", 'to: "b.*"')),
            C=imports(service("b.*", 'to: "c.*"', account="B")),
        )
    )
    responder, caller = login(server, "a"), login(server, "c")
    assert no_responders(caller.request("c.x"))
    responder.sub("a.*")
    caller.sub("mine")
    caller.pub("c.x", "ask", "mine")
    request = responder.next()
    info = request_info(request)
    assert (request.subject, request.data, info["acc"], info["svc"]) == ("a.x", b"ask", "C", "B")
    responder.pub(request.reply, "1")
    responder.pub(request.reply, "2")
    assert [(msg.subject, msg.data) for msg in received(caller, responder)] == [("mine", b"1")]


def test_an_account_can_import_its_own_service_under_another_name(start, login, received):
    server = start(config=accounts(A="exports: [{service: help}]\n" + imports(service("help", "to: alias"))))
    responder, caller = login(server, "a"), login(server, "a")
    responder.sub("help")
    caller.sub("mine")
    caller.pub("alias", reply="mine")
    [request] = received(responder, caller)
    assert request.reply.startswith("_R_.") and request_info(request)["acc"] == "A"
    responder.pub(request.reply, "done")
    assert [msg.data for msg in received(caller, responder)] == [b"done"]


def test_one_subject_can_call_services_in_two_accounts(start, login, received):
    export = "exports: [{service: help}]"
    server = start(config=accounts(A=export, C=export, B=imports(service("help"), service("help", account="C"))))
    a, caller, c = (login(server, name) for name in "abc")
    a.sub("help")
    c.sub("help")
    caller.sub("mine")
    caller.pub("help", reply="mine")
    a.pub(a.next().reply, "a")
    c.pub(c.next().reply, "c")
    assert sorted(msg.data for msg in received(caller, a, c)) == [b"a", b"c"]


def test_a_request_does_not_feed_the_streams_that_the_service_account_exports(start, login, received):
    server = start(
        config=accounts(
            A="exports: [{service: help}, {stream: help}]",
            B=imports(service("help")),
            C=imports(imported("stream", "A", "help", "prefix: seen")),
        )
    )
    caller, observer = login(server, "b"), login(server, "c")
    observer.sub(">")
    caller.pub("help", "x")
    assert received(observer, caller) == []
    local = login(server, "a")
    local.pub("help")
    assert subjects(received(observer, local)) == ["seen.help"]


def test_permissions_hold_on_both_sides_of_a_service(start, login, errors, received):
    responding = user("a", 'subscribe: {deny: "s.secret"}, allow_responses: true')
    calling = user("b", 'publish: {allow: ["t.*", "s.*"], deny: "t.barred"}')
    server = start(
        config=accounts(
            A=f'users: [{responding}, {user("mute", "publish: nothing")}]\nexports: [{{service: "s.*"}}]',
            B=f"users: [{calling}]\n" + imports(service("s.*", 'to: "t.*"')),
        )
    )
    responder, mute, caller = (login(server, name) for name in ["a", "mute", "b"])
    responder.sub("s.*")
    caller.sub("mine")
    publish(caller, "t.barred", "t.secret")
    caller.pub("t.open", reply="mine")
    assert errors(caller) == no_publish("t.barred")
    [request] = received(responder)
    mute.pub(request.reply, "not permitted")
    assert errors(mute) == no_publish(request.reply)
    responder.pub(request.reply, "permitted")
    assert [msg.data for msg in received(caller, responder)] == [b"permitted"]


def test_request_info_names_only_the_account_and_cannot_be_forged(linked):
    responder, caller = linked()
    for headers in [None, {"K": "v"}, {INFO: '{"acc":"A","user":"root"}', "K": "v"}, {INFO: "not json"}]:
        caller.pub("help", "body", headers=headers)
        request = responder.next()
        info = request_info(request)
        assert info["acc"] == "B" and set(info) <= {"acc", "rtt"}
        assert (request.data, request.headers.get("K")) == (b"body", (headers or {}).get("K"))


def test_share_adds_the_callers_details_to_request_info(linked):
    responder, caller = linked(wish="share: true")
    caller.pub("help")
    info = request_info(responder.next())
    expected = {"acc": "B", "user": "b", "name": "caller", "lang": "py", "ver": "1.2", "host": "127.0.0.1"}
    expected |= {"id": caller.info["client_id"], "server": caller.info["server_name"]}
    expected |= {"kind": "Client", "client_type": "nats"}
    assert {name: info.get(name) for name in expected} == expected
    assert "start" in info and "pw" not in info.values()


def test_a_responder_without_header_support_gets_the_bare_request(start, login):
    server = start(config=accounts(A="exports: [{service: help}]", B=imports(service("help"))))
    responder = login(server, "a", headers=False, no_responders=False)
    responder.sub("help")
    login(server, "b").pub("help", "body")
    request = responder.next()
    assert (request.raw_headers, request.data) == (b"", b"body")


def test_latency_events_report_answered_unanswerable_and_replyless_requests(linked):
    responder, caller = linked('latency: {sampling: "100%", subject: results}')
    results = responder.sub("results")
    caller.pub("help", reply="mine.1")
    responder.pub(responder.next().reply, "done")
    assert caller.next().data == b"done"
    event = responder.next(results).json()
    assert (event["type"], event["status"]) == ("io.nats.server.metric.v1.service_latency", 200)
    assert {"id", "timestamp", "start", "service", "system", "total"} <= set(event)
    assert event["requestor"]["acc"] == "B" and "name" not in event["requestor"]
    assert (event["responder"]["acc"], event["responder"]["name"]) == ("A", "responder")
    caller.pub("help")
    event = responder.next(results).json()
    assert (event["status"], event["description"]) == (400, "Bad Request")
    responder.send("UNSUB 1000\r\n")
    responder.flush()
    assert no_responders(caller.request("help"))
    event = responder.next(results).json()
    assert (event["status"], event["description"]) == (503, "Service Unavailable")


def test_a_latency_event_reports_a_request_that_timed_out(linked):
    responder, caller = linked('latency: results\nresponse_threshold: "50ms"', "share: true")
    results = responder.sub("results")
    caller.pub("help", reply="mine.1")
    event = responder.next(results).json()
    assert (event["status"], event["description"], event["requestor"]["name"]) == (504, "Service Timeout", "caller")


def test_sampling_by_headers_measures_only_requests_that_a_tracer_marked(linked):
    responder, caller = linked("latency: {sampling: headers, subject: results}")
    results = responder.sub("results")
    parent = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-"
    for headers in [None, {"traceparent": parent + "00"}, {"X-B3-Sampled": "0"}, {"traceparent": parent + "01"}]:
        caller.pub("help", reply="mine.1", headers=headers)
        responder.pub(responder.next("1000").reply, "done")
        assert caller.next().data == b"done"
    assert responder.next(results).json()["header"] == {"Traceparent": [parent + "01"]}
