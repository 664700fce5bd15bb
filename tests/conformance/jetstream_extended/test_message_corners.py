"""Corners of rollups, TTLs, markers, counters, schedules and republishing that need no more than one short wait."""

from jetstream_helpers import SECOND, Stream, bucket, error, from_now, ok, payload, pick, stored_headers, stream
from wire import eventually

LONG_AGO = "@at 2001-01-01T00:00:00+01:00"


def test_rollups_replace_a_subject_or_the_stream_and_pass_a_full_subject(js):
    plain = stream(js, "P")
    assert error(plain.publish("p.a", "x", {"Nats-Rollup": "sub"})) == (500, 10111)
    assert error(plain.update(allow_rollup_hdrs=True, deny_purge=True)) == (500, 10052)
    s = stream(js, allow_rollup_hdrs=True, discard="new", discard_new_per_subject=True, max_msgs_per_subject=2)
    consumer = s.consumer()
    s.fill("s.a", "s.b", "s.a")
    assert error(s.publish("s.a")) == (503, 10077)
    assert s.publish("s.a", "x", {"Nats-Rollup": "Some"})["error"]["description"] == 'rollup value invalid: "some"'
    for _ in range(2):
        ok(s.publish("s.a", "x", {"Nats-Rollup": "SUB", "Nats-Msg-Id": "once"}))
    assert s.stored() == [2, 4]
    ok(s.publish("s.c", "x", {"Nats-Rollup": "all"}))
    assert s.stored() == [5]
    assert pick(consumer.info(), "num_pending") == (1,) and consumer.info()["delivered"]["stream_seq"] == 4


def test_a_rollup_that_nobody_is_interested_in_still_removes(js):
    s = stream(js, allow_rollup_hdrs=True, retention="interest")
    s.consumer(filter_subject="s.a")
    s.fill("s.a", "s.a")
    assert s.publish("s.other", "x", {"Nats-Rollup": "all"})["seq"] == 3
    assert s.stored() == []


def test_markers_follow_values_but_not_purges_and_set_the_shortest_ttl(js):
    long = stream(js, subject_delete_marker_ttl=90 * SECOND)
    ok(long.publish("s.a", "x", {"Nats-TTL": "2s", "Nats-Msg-Id": "id"}))
    assert stored_headers(long.get(1)) == {"Nats-Msg-Id": "id", "Nats-TTL": "90"}
    assert long.publish_id("s.a", "id")["duplicate"]
    kv = bucket(js, history=1, subject_delete_marker_ttl=90 * SECOND, republish={"src": ">", "dest": "out.>"})
    sid = kv.client.sub("out.$KV.B.value")
    ok(kv.publish("$KV.B.purged", "", {"KV-Operation": "PURGE", "Nats-Rollup": "sub", "Nats-TTL": "1s"}))
    ok(kv.publish("$KV.B.value", "x", {"Nats-TTL": "1s"}))
    _, marker = (kv.client.next(sid, 10) for _ in range(2))
    assert pick(marker.headers, "Nats-Marker-Reason", "Nats-TTL", "Nats-Last-Sequence") == ("MaxAge", "1m30s", "2")
    eventually(lambda: kv.stored() == [3])


def test_a_counter_counts_under_its_transformed_subject_and_within_max_msg_size(js):
    s = stream(js, allow_msg_counter=True, max_msg_size=60, subject_transform={"src": "s.*.*", "dest": "s.$1"})
    assert [s.publish(subject, "", {"Nats-Incr": "+02"})["val"] for subject in ("s.a.x", "s.a.y")] == ["2", "4"]
    assert error(s.publish("s.a", "", {"Nats-Incr": "1" * 30})) == (400, 10054)
    assert error(s.publish("s.a", "", {"Nats-Incr": "1_0"})) == (400, 10171)
    assert payload(s.get(last_by_subj="s.a")) == b'{"val":"4"}'


def plan(s: Stream, pattern: str, subject: str = "s.plan", **settings: str):
    headers = {f"Nats-Schedule-{name.replace('_', '-')}": value for name, value in settings.items()}
    return s.publish(subject, "own", {"Nats-Schedule": pattern, "Nats-Schedule-Target": "s.due"} | headers)


def test_each_header_of_a_schedule_has_an_error_of_its_own(js):
    s = stream(js, allow_msg_schedules=True, allow_msg_ttl=True)
    for pattern, settings, code in [
        ("@daily", {"Time_Zone": "Nowhere/Land"}, 10223),
        ("@daily", {"Time_Zone": "+02:00"}, 10223),
        ("@every 1h", {"Time_Zone": "UTC"}, 10189),
        ("0 0 0 30 2 *", {}, 10189),
        ("0 0 0 * * 7", {}, 10189),
        ("@at 2031-01-01 00:00:00Z", {}, 10189),
        ("@daily", {"TTL": "1ms"}, 10191),
        ("@daily", {"Rollup": "all"}, 10192),
        ("@daily", {"Source": "s.due"}, 10203),
        ("@daily", {"Source": "elsewhere"}, 10203),
        ("@daily", {"Next": "soon"}, 10212),
    ]:
        assert error(plan(s, pattern, **settings)) == (400, code), (pattern, settings)
    ok(s.publish("s.plain"))
    for scheduler in ("s.plain", "s.stop", "s.*"):
        assert error(s.publish("s.stop", "", {"Nats-Schedule-Next": "purge", "Nats-Scheduler": scheduler})) == (
            400,
            10212,
        )
    assert error(s.publish("s.stop", "", {"Nats-Scheduler": "s.plan"})) == (400, 10212)
    assert s.state("last_seq") == 1


def test_a_firing_samples_its_source_and_carries_the_ttl_and_rollup_of_its_schedule(js):
    s = stream(js, allow_msg_schedules=True, allow_msg_ttl=True)
    ok(s.publish("s.sensor", "21", {"Unit": "C", "Nats-Msg-Id": "id", "Nats-Expected-Stream": "S"}))
    ok(s.publish("s.due", "stale"))
    ok(plan(s, LONG_AGO, Source="s.sensor", TTL="1h", Rollup="sub"))
    eventually(lambda: s.stored() == [1, 4])
    assert payload(s.get(4)) == b"21"
    assert stored_headers(s.get(4)) == {
        "Unit": "C",
        "Nats-Scheduler": "s.plan",
        "Nats-Schedule-Next": "purge",
        "Nats-TTL": "1h",
        "Nats-Rollup": "sub",
    }
    ok(plan(s, LONG_AGO, Source="s.silent"))
    eventually(lambda: s.stored() == [1, 4, 6])
    assert payload(s.get(6)) == b"own"


def test_a_schedule_stops_for_a_cancellation_or_a_later_message_and_keeps_its_zone(js):
    s = stream(js, allow_msg_schedules=True)
    soon = f"@at {from_now(0.8)}"
    ok(plan(s, soon, "s.cancelled"))
    ok(s.publish("s.stop", "", {"Nats-Schedule-Next": "purge", "Nats-Scheduler": "s.cancelled"}))
    ok(plan(s, soon, "s.overwritten"))
    ok(s.publish("s.overwritten"))
    _, sid = s.push(filter_subject="s.due")
    ok(plan(s, "* * * * * *", Time_Zone="Asia/Kolkata"))
    for firing in (s.client.next(sid, 10) for _ in range(2)):
        assert firing.headers["Nats-Scheduler"] == "s.plan" and firing.headers["Nats-Schedule-Next"].endswith("+05:30")
    assert s.stored()[:4] == [2, 3, 4, 5]


def test_republish_follows_an_update_and_the_subject_transform(js):
    s = stream(js, subject_transform={"src": "s.>", "dest": "t.>"}, republish={"src": ">", "dest": ">"})
    assert s.info()["config"]["republish"] == {"src": "t.>", "dest": "t.>"}
    sid = s.client.sub("*.a")
    other = js.client()
    ok(Stream(other).publish("s.a"))
    ok(s.update(republish={"dest": "u.>", "src": "t.>"}))
    ok(Stream(other).publish("s.a"))
    assert [s.client.next(sid).subject for _ in range(4)] == ["s.a", "t.a", "s.a", "u.a"]
