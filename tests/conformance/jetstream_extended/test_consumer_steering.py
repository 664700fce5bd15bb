"""Corners of pauses and priority groups."""

from jetstream_helpers import MS, SECOND, backlog, error, from_now, left_over, listen, ok, pick, receive, seqs, stream

NEVER = "0001-01-01T00:00:00Z"


def test_a_pause_is_announced_at_both_ends_and_leaves_its_time_in_the_config(js):
    s, c = backlog(js, 1)
    events = listen(js, "$JS.EVENT.ADVISORY.CONSUMER.PAUSE.S.C")

    def level():
        return c.info("config")["metadata"]["_nats.req.level"]

    assert ok(c.api("PAUSE", {"pause_until": "9999-01-01T00:00:00Z"}))["paused"]
    assert s.client.next(c.pull(batch=1, no_wait=True)).status == (404, "No Messages")
    waiting = c.park(batch=1)
    until = ok(c.api("PAUSE", {"pause_until": from_now(0.3)}))["pause_until"]
    assert seqs([s.client.next(waiting)]) == [1]
    assert [events.next().json()["paused"] for _ in range(3)] == [True, True, False]
    assert (c.info("paused", "pause_remaining"), c.info("config")["pause_until"], level()) == ((None, None), until, "1")
    ok(c.update(pause_until=from_now(60)))
    assert (c.info("paused"), c.info("config")["pause_until"]) == (None, until)
    assert pick(ok(c.api("PAUSE", {})), "paused", "pause_until", "pause_remaining") == (False, NEVER, None)
    assert (pick(events.next().json(), "paused", "pause_until"), level()) == ((False, NEVER), "0")
    assert error(c.api("PAUSE", {"pause_until": "soon"})) == (400, 10025)
    assert error(s.client.api("CONSUMER.PAUSE.S.OTHER")) == (404, 10014)


def test_a_pin_passes_to_a_standby_once_its_client_stops_pulling(js):
    s = stream(js)
    grouped = {"priority_policy": "pinned_client", "priority_groups": ["jobs"]}
    assert s.consumer("DEFAULT", **grouped).info("config")["priority_timeout"] == 120 * SECOND
    c = s.consumer(priority_timeout=400 * MS, headers_only=True, **grouped)
    assert c.info("priority_groups") == [{"group": "jobs", "pinned_ts": NEVER}]
    events = listen(js, "$JS.EVENT.ADVISORY.CONSUMER.*.S.C")
    ok(s.publish("s.a", "abc", {"Own": "header"}))
    first = c.park(batch=3, group="jobs")
    headers = s.client.next(first).headers
    pin = headers["Nats-Pin-Id"]
    assert headers == {"Own": "header", "Nats-Msg-Size": "3", "Nats-Pin-Id": pin}
    standby = c.pull(batch=1, group="jobs")
    assert pick(events.next().json(), "account", "group", "pinned_id") == ("$G", "jobs", pin)
    unpinned = events.next()
    assert (unpinned.subject.split(".")[4], unpinned.json()["reason"]) == ("UNPINNED", "timeout")
    s.fill("s.a")
    ended = s.client.next(first)
    assert (ended.status, ended.headers) == ((423, "Nats-Wrong-Pin-Id"), left_over(2, 0))
    assert s.client.next(standby).headers["Nats-Pin-Id"] == events.next().json()["pinned_id"] != pin
    assert [error(c.api("UNPIN", body))[1] for body in (None, {}, {"group": "a b"})] == [10025, 10025, 10162]


def test_equal_priorities_take_turns_and_a_pull_without_json_comes_last(js):
    s = stream(js)
    c = s.consumer(priority_policy="prioritized", priority_groups=["a", "b"])
    inbox, bare = s.client.inbox()
    s.client.pub(c.next_subject, "1", inbox)
    pulls = [c.pull(batch=2, group=group, priority=priority) for group, priority in [("a", 9), ("b", 1), ("a", 1)]]
    s.fill(*["s.a"] * 7)
    assert [seqs(receive(s.client, sid, 2)) for sid in pulls] == [[5, 6], [1, 3], [2, 4]]
    assert seqs([s.client.next(bare)]) == [7]
