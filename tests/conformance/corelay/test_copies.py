"""What corelay promises of mirrors and sources beyond what nats-server does."""

import signal

from access_helpers import accounts, imported, imports
from jetstream_helpers import Stream, error, ok, payload, stream
from wire import eventually


def test_an_external_prefix_reaches_nothing_but_an_exported_consumer_request(start):
    exports = 'exports: [{service: "$JS.API.>"}, {service: "orders.>"}]'
    wanted = imports(
        imported("service", "A", "$JS.API.STREAM.DELETE.*", 'to: "trap.CONSUMER.CREATE.*"'),
        imported("service", "A", "orders.>"),
    )
    on = "jetstream: enabled\n"
    server = start(config=accounts(A=on + exports, B=on + wanted), jetstream=True)
    a, b = (Stream(server.client(user=name, **{"pass": "pw"})) for name in "ab")
    ok(a.create(subjects=["orders.>"]))
    ok(b.create(subjects=["own.>"]))
    b.client.sub("plain.>")
    prefixes = ["trap", "orders", "own", "plain", "$JS.API.STREAM.DELETE.S"]
    t = b.sibling("T", sources=[{"name": "S", "external": {"api": prefix}} for prefix in prefixes])
    eventually(lambda: [it.get("error", {}).get("err_code") for it in t.info()["sources"]] == [10045] * len(prefixes))
    assert (a.state("messages"), b.state("messages"), b.client.take()) == (0, 0, [])


def test_a_full_copy_reports_its_lag_and_asks_again_for_what_it_could_not_hold(js):
    s = stream(js, storage="memory")
    for number in range(12):
        ok(s.publish(f"s.{number % 6}", str(number).ljust(1_000_000)))
    sources = [{"name": "S", "filter_subject": f"s.{number}"} for number in range(6)]
    t = s.sibling("T", sources=sources, storage="memory", max_msgs=1, discard="new")
    eventually(lambda: sum(it["lag"] for it in t.info()["sources"]) == 11)
    ok(t.update(max_msgs=-1))
    eventually(lambda: t.state("messages") == 12)
    assert sorted(it["seq"] for it in t.info()["sources"]) == [7, 8, 9, 10, 11, 12]


def test_a_message_that_is_too_large_holds_up_its_copy_and_says_why(js):
    s = stream(js)
    m = s.sibling("M", mirror={"name": "S"}, max_msg_size=4)
    for body in ("fits", "too large", "fits"):
        ok(s.publish("s.a", body))
    eventually(lambda: m.info()["mirror"]["lag"] == 2)
    assert (m.stored(), m.info()["mirror"]["error"]["err_code"]) == ([1], 10054)
    ok(m.update(max_msg_size=-1))
    eventually(lambda: m.stored() == [1, 2, 3])
    assert "error" not in m.info()["mirror"]


def test_an_origin_that_turns_to_interest_keeps_what_its_copy_lacks(js):
    s = stream(js)
    t = s.sibling("T", sources=[{"name": "S"}], max_msgs=1, discard="new")
    s.fill("s.a", "s.a", "s.a")
    eventually(lambda: t.info()["sources"][0]["lag"] == 2)
    ok(s.update(retention="interest"))
    assert (s.stored(), s.state("consumer_count")) == ([1, 2, 3], 1)
    ok(t.update(max_msgs=-1))
    eventually(lambda: s.state("messages") == 0)
    assert [payload(it) for it in t.messages()] == [b"1", b"2", b"3"]


def test_only_a_way_back_is_a_cycle(js):
    a = stream(js, "A")
    b = a.sibling("B", subjects=["b.>"], sources=[{"name": "A", "filter_subject": "a.>"}])
    a.sibling("DIAMOND", sources=[{"name": "A"}, {"name": "B"}])
    assert error(a.update(sources=[{"name": "B", "filter_subject": "a.x"}])) == (500, 10052)
    ok(a.update(sources=[{"name": "B", "filter_subject": "b.>"}]))
    a.fill("a.x", "b.x")
    eventually(lambda: a.state("messages") == b.state("messages") == 2)


def test_an_origin_is_found_under_the_servers_own_domain(start):
    s = stream(start(config="jetstream { domain: hub }", jetstream=True))
    s.fill("s.a")
    m = s.sibling("M", mirror={"name": "S", "external": {"api": "$JS.hub.API"}})
    eventually(lambda: m.messages() == s.messages())


def test_a_client_gains_nothing_by_posing_as_a_copy(js):
    s = stream(js, max_consumers=1)
    s.consumer()
    assert error(s.try_consumer("MORE", sourcing=True)) == (400, 10026)
    hidden = {"stream_name": "S", "config": {"direct": True, "deliver_subject": "to.me"}}
    assert error(s.client.api("CONSUMER.CREATE.S", hidden)) == (400, 10026)

    queue = stream(js, "Q", retention="workqueue")
    queue.consumer("FIRST", filter_subject="q.a", sourcing=True)
    assert error(queue.try_consumer("RIVAL", filter_subject="q.a", sourcing=True)) == (400, 10100)
    assert error(s.client.api("CONSUMER.CREATE.Q", hidden | {"stream_name": "Q"})) == (400, 10098)

    t = queue.sibling("T", sources=[{"name": "Q", "filter_subject": "q.b"}])
    (name,) = eventually(lambda: set(queue.consumer_names()) - {"FIRST"})
    theft = {"name": name, "direct": True, "sourcing": True, "deliver_subject": "to.me", "filter_subject": "q.b"}
    error(s.client.api("CONSUMER.CREATE.Q", {"stream_name": "Q", "config": theft}))
    queue.fill("q.b")
    eventually(lambda: t.state("messages") == 1)


def test_a_copy_catches_up_at_once_when_its_account_has_jetstream_again(start):
    on = "jetstream: enabled\n"
    exports = 'exports: [{service: "$JS.API.CONSUMER.>"}, {stream: "to.b.>"}]'
    wanted = imports(
        imported("service", "A", "$JS.API.CONSUMER.>", 'to: "JS.A.API.CONSUMER.>"'), imported("stream", "A", "to.b.>")
    )
    server = start(config=accounts(A=on + exports, B=on + wanted), jetstream=True)
    a, b = (Stream(server.client(user=name, **{"pass": "pw"})) for name in "ab")

    def reload(setting):
        with open(server.args[server.args.index("-c") + 1], "w") as file:
            file.write(accounts(A=on + exports, B=setting + wanted))
        server.send_signal(signal.SIGHUP)
        eventually(lambda: ("error" not in b.client.api("INFO")) == bool(setting))

    ok(a.create(subjects=["s.>"]))
    ok(b.create(mirror={"name": "S", "external": {"api": "JS.A.API", "deliver": "to.b"}}))
    a.fill("s.a")
    eventually(lambda: b.state("messages") == 1)
    reload("")
    a.fill("s.b")
    reload(on)
    # Less than the silence after which it would ask again anyway.
    eventually(lambda: b.state("messages") == 2, 7)
