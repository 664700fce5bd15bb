"""The corners of subject mappings, and their place among permissions, imports and JetStream."""

from collections import Counter

import pytest

from access_helpers import accounts, imported, imports, no_publish, no_responders, publish, subjects, users
from jetstream_helpers import Stream, ok


def fnv1a(text):
    value = 0x811C9DC5
    for byte in text.encode():
        value = (value ^ byte) * 0x01000193 & 0xFFFFFFFF
    return value


def test_every_function_on_ordinary_and_short_tokens(start):
    cases = {
        "{{splitFromLeft(1,2)}}": {"abcde": "ab.cde", "ab": "ab", "a": "a"},
        "{{SplitFromRight(1,2)}}": {"abcde": "abc.de", "ab": "ab"},
        "{{sliceFromLeft(1,2)}}": {"abcde": "ab.cd.e", "abcd": "ab.cd", "a": "a"},
        "{{slicefromright( 1 , 2 )}}": {"abcde": "a.bc.de", "abcd": "ab.cd", "ab": "ab"},
        "{{left(1,2)}}": {"abcde": "ab", "a": "a"},
        "{{right(1,2)}}": {"abcde": "de", "a": "a"},
        "{{split(1,-)}}": {"-a-b-": "a.b", "abc": "abc", "a---b": "a.b"},
        "{{split(1,ab)}}": {"1ab2a3": "1.2a3"},
        "$1.{{wildcard(1)}}.$1": {"x": "x.x.x"},
        "x$1.$x.$": {"a": "x$1.$x.$"},
        "{{partition(1,1)}}": {"a": "0"},
        "{{partition(0,1)}}": {"a": "0"},
        "{{partition(1000,1)}}": {key: str(fnv1a(key) % 1000) for key in ["a", "zoë", "k" * 100]},
        "{{random(1)}}": {"a": "0"},
    }
    rules = "\n".join(f'"f{number}.*": "out.{function}"' for number, function in enumerate(cases))
    rules += '\n"whole.*.>": "out.{{partition(1000)}}.$1.>"\n"*.lead": "$1.out"'
    client = start(config=f"mappings {{\n{rules}\n}}").client()
    client.sub(">")
    for number, (function, results) in enumerate(cases.items()):
        publish(client, *(f"f{number}.{token}" for token in results))
        assert subjects(client.take()) == [f"out.{result}" for result in results.values()], function
    publish(client, "whole.a.b.c", "x.lead")
    assert subjects(client.take()) == [f"out.{fnv1a('whole.a.b.c') % 1000}.a.b.c", "x.out"]


def test_weights_are_drawn_afresh_for_each_message(start):
    client = start(
        config="""mappings {
          halves: [{dest: left, weight: 50}, {dest: right, weight: "50%"}]
          "wild.*": [{destination: "canary.$1", weight: 25%}]
          lossy: [{destination: lossy, weight: 50%}]
          mixed: [{destination: mixed, weight: 25%}, {destination: moved, weight: 25%}]
          never: [{destination: elsewhere, weight: 0%}]
          lost: [{destination: lost, weight: 0%}]
          dice: "face.{{random(4)}}"
          local: [{destination: here, weight: 100%}, {destination: there, weight: 100%, cluster: east}]
        }"""
    ).client()
    client.sub(">")

    def outcome(subject):
        publish(client, *[subject] * 1000)
        return Counter(subjects(client.take()))

    # The margin is seven standard deviations.
    for subject, shares in {
        "halves": {"left": 500, "right": 500},
        "wild.x": {"canary.x": 250, "wild.x": 750},
        "lossy": {"lossy": 500},
        "mixed": {"mixed": 250, "moved": 250},
        "dice": {f"face.{face}": 250 for face in range(4)},
    }.items():
        assert outcome(subject) == pytest.approx(shares, abs=111), subject
    assert (outcome("never"), outcome("lost"), outcome("local")) == ({"never": 1000}, {}, {"here": 1000})


def test_of_overlapping_mappings_exactly_one_applies_and_always_the_same(start):
    """Which one is not pinned: nats-server's choice changes from one start to the next."""
    client = start(config='mappings { "a.b": literal, "a.*": star, "*.*": wide }').client()
    client.sub(">")
    for subject, candidates in [("a.b", {"literal", "star", "wide"}), ("a.c", {"star", "wide"}), ("b.c", {"wide"})]:
        publish(client, *[subject] * 20)
        [(chosen, count)] = Counter(subjects(client.take())).items()
        assert chosen in candidates and count == 20


def test_only_the_subject_changes_and_an_answer_is_mapped_like_any_publish(start, received):
    server = start(config="mappings { old: new, back: moved }")
    caller, responder = server.client(), server.client()
    responder.sub("old")
    answer = caller.request("old")
    assert no_responders(answer) and answer.headers == {"Nats-Subject": "new"}
    sid = responder.sub("new", "q")
    caller.sub("back")
    caller.sub("moved")
    caller.pub("old", "body", "back", {"K": "v"})
    [msg] = received(responder, caller)
    assert (msg.subject, msg.sid, msg.reply, msg.headers, msg.data) == ("new", sid, "back", {"K": "v"}, b"body")
    responder.pub("back")
    assert subjects(received(caller, responder)) == ["moved"]


def test_mappings_belong_to_one_account_and_those_at_the_top_to_the_global_one(start, login):
    server = start(config=accounts(A="mappings { x: in.a }", B="") + users() + "mappings { x: in.global }")
    for name, expected in [("a", "in.a"), ("b", "x"), ("free", "in.global")]:
        client = login(server, name)
        client.sub(">")
        publish(client, "x")
        assert subjects(client.take()) == [expected]


def test_permissions_judge_the_subject_that_a_mapping_gives(start, login, errors, received):
    config = users(source="publish: old", target="publish: new", reader='subscribe: {deny: "new"}')
    server = start(config=config + "mappings { old: new }")
    source, target, reader, free = (login(server, name) for name in ["source", "target", "reader", "free"])
    reader.sub(">")
    free.sub(">")
    publish(source, "old")
    publish(target, "old")
    assert (errors(source), errors(target)) == (no_publish("new"), [])
    assert (subjects(received(free)), received(reader)) == (["new"], [])


def test_mappings_come_before_exports_and_after_service_imports_but_not_after_stream_imports(start, login, received):
    server = start(
        config=accounts(
            A='exports: [{stream: "e.*"}, {service: "s.*"}]\nmappings { raw: e.mapped, e.hidden: private, s.v1: s.v2 }',
            B=imports(imported("stream", "A", "e.*"), imported("service", "A", "s.*"))
            + "mappings { e.mapped: again, ask: s.v1, s.kept: local, mine: other }",
        )
    )
    a, b = login(server, "a", echo=False), login(server, "b", echo=False)
    a.sub("s.*")
    b.sub(">")
    publish(a, "raw", "e.hidden")
    assert subjects(received(b, a)) == ["e.mapped"]
    publish(b, "s.kept")
    b.pub("ask", reply="answer")
    [request] = received(a, b)
    assert request.subject == "s.v2"
    a.pub(request.reply)
    assert subjects(received(b, a)) == ["answer"]
    b.pub("ask", reply="mine")
    a.pub(a.next().reply)
    assert subjects(received(b, a)) == ["other"]


def test_a_stream_stores_the_mapped_subject_and_the_api_can_have_an_alias(start):
    server = start(config='mappings { "in.*": "s.$1", "alias.>": "$JS.API.>" }', jetstream=True)
    handle = Stream(server.client())
    ok(handle.create(subjects=["s.*"], storage="memory"))
    assert handle.publish("in.x") == {"stream": "S", "seq": 1}
    assert handle.get(1)["subject"] == "s.x"
    assert handle.client.request("alias.STREAM.INFO.S").json()["state"]["messages"] == 1


def test_a_domain_is_a_mapping_onto_the_jetstream_api(start, login, errors):
    rules = {"plain": 'publish: "$JS.API.>"', "domain": 'publish: "$JS.hub.API.>"'}
    server = start(config=users(**rules) + "jetstream { domain: hub }", jetstream=True)
    client = login(server, "plain")
    assert client.info["domain"] == client.request("$JS.hub.API.INFO").json()["domain"] == "hub"
    ok(client.request("$JS.hub.API.STREAM.CREATE.KV_B", '{"name":"KV_B","subjects":["$KV.B.>"]}').json())
    assert client.api("STREAM.NAMES")["streams"] == ["KV_B"]
    free = login(server, "free")
    assert free.request("$JS.hub.API.$KV.B.key", "v").json() == {"stream": "KV_B", "domain": "hub", "seq": 1}
    assert no_responders(free.request("$JS.other.API.INFO"))
    refused = login(server, "domain")
    publish(refused, "$JS.hub.API.INFO")
    assert errors(refused) == no_publish("$JS.API.INFO")
