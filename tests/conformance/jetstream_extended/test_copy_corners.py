"""Mirrors and sources: their rules, origins that keep messages for consumers, full copies, and other accounts."""

from access_helpers import accounts, imported, imports
from jetstream_helpers import SECOND, Consumer, Stream, error, ok, payload, pick, stored_headers, stream
from wire import eventually

PATIENCE = 30


def holds(handle, count):
    eventually(lambda: handle.state("messages") == count, PATIENCE)
    return handle.messages()


def provenance(message):
    return stored_headers(message)["Nats-Stream-Source"].split(" ")


def test_impossible_mirrors_and_sources_are_refused(js):
    s = stream(js, max_msg_size=100)
    rename = {"src": "s.a.*", "dest": "x.{{wildcard(1)}}"}
    named = {"name": "C", "deliver_subject": "to.c"}
    for settings, of_mirror, of_source in [
        ({"name": ""}, 10142, 10141),
        ({"filter_subject": "s..a"}, 10049, 10049),
        ({"filter_subject": "s.a", "subject_transforms": [rename]}, 10150, 10144),
        ({"subject_transforms": [{"src": "s..a", "dest": "x"}]}, 10151, 10145),
        ({"subject_transforms": [{"src": "s.*", "dest": "x.{{wildcard(2)}}"}]}, 10154, 10146),
        ({"subject_transforms": [rename, {"src": "s.a.b", "dest": "y"}]}, 10152, 10147),
        ({"consumer": {"name": "C"}}, 10213, 10215),
        ({"consumer": named, "opt_start_seq": 2}, 10213, 10215),
        ({"external": {"api": "$JS.API"}}, 10021, 10021),
        ({"external": {"api": "far.*"}}, 10052, 10052),
        ({"external": {"api": "far", "deliver": "to.>"}}, 10024, 10024),
    ]:
        origin, t = {"name": "S"} | settings, Stream(s.client, "T")
        assert (error(t.create(mirror=origin))[1], error(t.create(sources=[origin]))[1]) == (of_mirror, of_source)
    assert error(t.create(mirror={"name": "S"}, max_msg_size=99)) == (400, 10030)
    assert error(t.create(sources=[{"name": "S"}], max_msg_size=99)) == (400, 10046)
    assert error(t.create(mirror={"name": "T"})) == (500, 10052)
    assert error(t.create(mirror={"name": "S"}, allow_atomic=True)) == (400, 10198)
    assert error(t.create(mirror_direct=True)) == (500, 10052)
    twice = [{"name": "S", "consumer": named}, {"name": "S", "consumer": named, "subject_transforms": [rename]}]
    assert error(t.create(sources=twice)) == (400, 10216)
    assert error(s.update(subjects=[], mirror={"name": "OTHER"})) == (400, 10055)
    config = ok(t.create(sources=[{"name": "S"}]))["config"]
    assert pick(config, "subjects", "duplicate_window") == (None, None)


def test_copies_lose_their_guards_and_only_a_source_with_a_window_drops_repeated_ids(js):
    a, b = stream(js, "A"), stream(js, "B")
    ok(a.publish("a.x", "1", {"Nats-Msg-Id": "same", "Nats-Expected-Stream": "A"}))
    both = [{"name": "A"}, {"name": "B"}]
    every, once = a.sibling("EVERY", sources=both), a.sibling("ONCE", sources=both, duplicate_window=60 * SECOND)
    holds(every, 1)
    holds(once, 1)
    ok(b.publish("b.x", "2", {"Nats-Msg-Id": "same"}))
    ok(b.publish("b.x", "3", {"Nats-Expected-Last-Sequence": "1"}))
    assert [payload(it) for it in holds(once, 2)] == [b"1", b"3"]
    copies = holds(every, 3)
    assert [sorted(stored_headers(it)) for it in copies[::2]] == [
        ["Nats-Msg-Id", "Nats-Stream-Source"],
        ["Nats-Stream-Source"],
    ]
    mirror = a.sibling("M", mirror={"name": "EVERY"}, duplicate_window=60 * SECOND)
    chained = a.sibling("CHAINED", sources=[{"name": "EVERY"}])
    assert holds(mirror, 3) == copies
    assert [provenance(it)[:2] for it in holds(chained, 3)] == [["EVERY", "1"], ["EVERY", "2"], ["EVERY", "3"]]


def test_sources_come_and_go_and_a_mirror_can_be_promoted(start):
    server = start(jetstream=True, monitor=True)
    s = stream(server, max_consumers=1)
    s.fill("s.a", "s.b", "s.a")
    of_a, of_b = ({"name": "S", "filter_subject": subject} for subject in ("s.a", "s.b"))
    t = s.sibling("T", sources=[of_a])
    m = s.sibling("M", mirror={"name": "S", "opt_start_time": s.get(2)["time"]})
    holds(t, 2)
    assert holds(m, 2) == s.messages()[1:]
    assert (s.state("consumer_count"), s.consumer_names()) == (0, [])
    s.consumer()
    listed = {it["config"]["name"]: it for it in s.client.api("STREAM.LIST")["streams"]}
    details = {it["name"]: it for it in server.monitor("/jsz?streams=1")["account_details"][0]["stream_detail"]}
    for infos in (listed, details):
        assert pick(infos["T"]["sources"][0], "name", "filter_subject", "lag", "seq") == ("S", "s.a", 0, 3)
        assert 0 < infos["M"]["mirror"]["active"] < 5 * SECOND

    assert [it["filter_subject"] for it in ok(t.update(sources=[of_b]))["sources"]] == ["s.b"]
    s.fill("s.a")
    holds(t, 3)
    ok(t.update(sources=[of_b, of_a]))
    assert [provenance(it)[1] for it in holds(t, 4)] == ["1", "3", "2", "4"]

    holds(m, 3)
    assert "mirror" not in ok(m.update(mirror=None, subjects=["m.>"]))
    s.fill("s.b")
    holds(t, 5)
    assert m.publish("m.own")["seq"] == 5


def test_a_source_starts_again_on_an_origin_that_was_made_anew(js):
    s = stream(js)
    t = s.sibling("T", sources=[{"name": "S"}])
    s.fill("s.a", "s.a")
    holds(t, 2)
    ok(s.api("DELETE"))
    stream(js).fill("s.new")
    eventually(lambda: t.state("messages") == 3, 60)
    first, _, new = map(provenance, t.messages())
    assert (new[:5], len(new[5])) == (["S", "1", ">", ">", "s.new"], 8)
    assert new[5] != first[5]


def test_a_work_queue_keeps_what_a_full_copy_cannot_take(js):
    s = stream(js, retention="workqueue", max_consumers=1)
    s.fill(*["s.a"] * 5)
    t = s.sibling("T", sources=[{"name": "S"}], retention="workqueue", max_msgs=2, discard="new")
    holds(t, 2)
    assert s.stored()[-3:] == [3, 4, 5]
    # The name is a hash of the copy's name and account.
    assert s.consumer_names() == ["JS_SRC_z0QrXDOm"]
    config = Consumer(s.client, "S", "JS_SRC_z0QrXDOm").info("config")
    assert pick(config, "ack_policy", "sourcing", "max_ack_pending") == ("flow_control", True, 1000)
    s.consumer("OTHER", filter_subject="s.b")
    worker, seen = t.consumer(), []
    while len(seen) < 5:
        for msg in worker.available():
            seen.append(msg.data)
            worker.ack(msg)
    assert seen == [b"1", b"2", b"3", b"4", b"5"]
    holds(s, 0)
    ok(t.api("DELETE"))
    eventually(lambda: s.consumer_names() == ["OTHER"])


def test_a_named_consumer_must_acknowledge_by_flow_control(js):
    s = stream(js, retention="interest")
    for settings, err_code in [
        ({"deliver_subject": ""}, 10218),
        ({"max_ack_pending": -1}, 10220),
        ({"ack_wait": SECOND}, 10221),
        ({"max_deliver": 2}, 10222),
    ]:
        assert error(s.try_consumer(**{"ack_policy": "flow_control", "deliver_subject": "d"} | settings))[1] == err_code
    config = s.consumer("GOOD", ack_policy="flow_control", deliver_subject="to.good").info("config")
    assert pick(config, "flow_control", "idle_heartbeat") == (True, SECOND)
    assert config["metadata"]["_nats.req.level"] == "4"
    s.consumer("BAD", deliver_subject="to.bad", filter_subject="s.other")
    s.fill("s.a", "s.a")
    good = s.sibling("M", mirror={"name": "S", "consumer": {"name": "GOOD", "deliver_subject": "to.good"}})
    bad = s.sibling("T", sources=[{"name": "S", "consumer": {"name": "BAD", "deliver_subject": "to.bad"}}])
    holds(good, 2)
    holds(s, 0)
    assert eventually(lambda: bad.info()["sources"][0].get("error"), PATIENCE)["err_code"] == 10217
    ok(good.api("DELETE"))
    assert s.consumer_names() == ["BAD", "GOOD"]


def test_a_mirror_answers_direct_gets_for_an_origin_that_has_gone(js):
    s = stream(js, allow_direct=True)
    mirrors = [s.sibling(name, mirror={"name": "S"}) for name in "MN"]
    s.fill("s.a")
    for mirror in mirrors:
        holds(mirror, 1)
        assert mirror.info()["config"]["mirror_direct"]
    ok(s.api("DELETE"))
    eventually(lambda: s.direct(seq=1).data == b"1")
    inbox, sid = s.client.inbox()
    s.client.pub("$JS.API.DIRECT.GET.S.s.a", reply=inbox)
    (answer,) = s.client.drain(sid)
    assert answer.headers["Nats-Stream"] in "MN"


def test_copies_cross_accounts_through_imports_and_never_without(start):
    exports = 'exports: [{service: "$JS.API.CONSUMER.>"}, {stream: "to.b.>"}, {service: "$JS.FC.>"}]'
    wanted = imports(
        imported("service", "A", "$JS.API.CONSUMER.>", 'to: "JS.A.API.CONSUMER.>"'),
        imported("stream", "A", "to.b.>"),
        imported("service", "A", "$JS.FC.>"),
    )
    on = "jetstream: enabled\n"
    server = start(config=accounts(A=on + exports, B=on + wanted, C=on), jetstream=True)
    a, b, c = (Stream(server.client(user=name, **{"pass": "pw"})) for name in "abc")
    ok(a.create(subjects=["s.>"]))
    queue = a.sibling("Q", subjects=["q"], retention="workqueue")
    queue.fill("q")
    # More than flow control lets through unanswered.
    for _ in range(12):
        ok(a.publish("s.big", bytes(256 << 10)))
    a.fill("s.a")
    external = {"api": "JS.A.API", "deliver": "to.b"}
    ok(c.create(mirror={"name": "S", "external": external}))
    ok(b.create(mirror={"name": "S", "external": external}))
    t = b.sibling("T", sources=[{"name": "Q", "external": external, "filter_subject": "q"}])
    eventually(lambda: b.state("messages") == 13, PATIENCE)
    assert b.get(13) == a.get(13)
    assert b.info()["mirror"]["external"] == external
    assert provenance(holds(t, 1)[0])[:5] == ["Q:3V17LQ3b", "1", "q", ">", "q"]
    holds(queue, 0)
    assert (c.state("messages"), c.info()["mirror"]["active"]) == (0, -1)
