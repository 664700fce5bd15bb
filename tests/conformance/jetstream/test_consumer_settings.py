"""Consumer settings: their defaults, their bounds, and what changing one does."""

import time

from jetstream_helpers import (
    MS,
    SECOND,
    Stopwatch,
    attempt,
    backlog,
    both_storages,
    error,
    from_now,
    numbering,
    ok,
    pick,
    receive,
    seqs,
    stream,
)
from wire import eventually


def test_defaults_depend_on_the_ack_policy_and_on_push_or_pull(js):
    s = stream(js)
    names = ("ack_wait", "max_ack_pending", "max_waiting", "max_deliver", "num_replicas")
    assert pick(s.consumer("NONE", ack_policy="none").info("config"), *names) == (None, None, 512, -1, 0)
    push = s.consumer("PUSH", ack_policy="all", deliver_subject="out", max_deliver=-5, max_ack_pending=-5)
    assert pick(push.info("config"), *names) == (30 * SECOND, -1, None, -1, 0)


def test_every_setting_is_reported_back_and_sending_the_report_changes_nothing(js):
    s = stream(js)
    shared = {"description": "café", "sample_freq": "30%", "headers_only": True, "inactive_threshold": 60 * SECOND}
    pull = {"max_batch": 5, "max_expires": SECOND, "max_bytes": 999, "backoff": [SECOND], "filter_subjects": ["s.a"]}
    push = {"deliver_subject": "out", "deliver_group": "g", "rate_limit_bps": 8000, "idle_heartbeat": SECOND}
    start = {"deliver_policy": "by_start_time", "opt_start_time": "2020-01-02T03:04:05.123456789Z", "num_replicas": 1}
    for name, sent in [("PULL", shared | pull), ("PUSH", shared | push | start)]:
        consumer = s.consumer(name, **sent)
        config = consumer.info("config")
        assert {key: config.get(key) for key in sent} == sent
        again = consumer.api("CREATE", {"stream_name": "S", "config": config, "action": "create"})
        assert ok(again)["config"] == config


def test_settings_out_of_range_or_out_of_place_are_refused(js):
    s = stream(js)
    for config, refusal in [
        ({"ack_wait": -1}, (400, 10183)),
        ({"backoff": [SECOND, -1]}, (400, 10184)),
        ({"description": "x" * 4097}, (400, 10107)),
        ({"metadata": {"k": "x" * 140_000}}, (400, 10135)),
        ({"sample_freq": "often"}, (400, 10095)),
        ({"rate_limit_bps": 1000}, (400, 10086)),
        ({"flow_control": True}, (400, 10089)),
        ({"max_expires": 1000}, (400, 10115)),
        ({"num_replicas": 3}, (500, 10074)),
        ({"num_replicas": -1}, (400, 10133)),
        ({"filter_subject": "s..a"}, (500, 10052)),
        ({"deliver_policy": "by_start_time"}, (400, 10094)),
        ({"deliver_policy": "new", "opt_start_time": from_now(0)}, (400, 10094)),
        ({"deliver_subject": "out..x"}, (400, 10112)),
        ({"deliver_subject": "out", "idle_heartbeat": 99 * MS}, (400, 10083)),
        ({"deliver_subject": "out", "ack_policy": "none", "max_ack_pending": 5}, (400, 10082)),
        ({"ack_policy": "sometimes"}, (400, 10025)),
        ({"no_such_field": 1}, (400, 10025)),
    ]:
        assert error(s.try_consumer(**config)) == refusal, list(config)
    assert s.consumer_names() == []


def test_names_come_from_the_subject_or_the_body_and_are_checked(js):
    def create(subject, **config):
        return s.client.api(f"CONSUMER.{subject}", {"stream_name": "S", "config": config})

    s = stream(js)
    assert ok(create("CREATE.S.SUBJECT"))["config"]["name"] == "SUBJECT"
    assert ok(create("CREATE.S", name="BODY"))["name"] == "BODY"
    assert error(create("DURABLE.CREATE.S.C")) == (400, 10018)
    assert error(create("CREATE.S.C.s.a", filter_subjects=["s.a"])) == (400, 10137)
    assert error(s.try_consumer("a/b")) == error(s.try_consumer("a\\b")) == (400, 10127)
    assert error(s.try_consumer("x" * 256)) == (400, 10102)
    assert error(create("CREATE.S", name="a.b")) == (500, 10052)


def test_filters_may_intersect_if_neither_contains_the_other_and_a_message_comes_once(js):
    s = stream(js)
    s.fill("s.a.x", "s.a.y", "s.b.x", "s.b.y")
    consumer = s.consumer(filter_subjects=["s.a.*", "s.*.x"])
    assert consumer.info("num_pending") == 3
    assert seqs(consumer.available()) == [1, 2, 3]


def test_more_settings_that_an_update_cannot_change(js):
    s = stream(js)
    pull = s.consumer("PULL", deliver_policy="by_start_sequence", opt_start_seq=2)
    push = s.consumer("PUSH", deliver_subject="out", idle_heartbeat=SECOND)
    for consumer, change in [
        (pull, {"opt_start_seq": 3}),
        (pull, {"mem_storage": True}),
        (pull, {"deliver_subject": "out", "max_waiting": 0}),
        (push, {"deliver_subject": "", "idle_heartbeat": 0}),
        (push, {"idle_heartbeat": 2 * SECOND}),
        (push, {"flow_control": True}),
    ]:
        before = consumer.info("config")
        assert error(consumer.update(**change)) == (500, 10012), change
        assert consumer.info("config") == before


@both_storages
def test_a_new_filter_applies_from_the_current_position_and_keeps_pending_messages(js, storage):
    s = stream(js, storage=storage)
    s.fill("s.b", "s.a", "s.b", "s.a", "s.b")
    consumer = s.consumer(filter_subject="s.a")
    held = consumer.one()
    updated = ok(consumer.update(filter_subject="s.b"))
    assert pick(updated, "num_pending", "num_ack_pending") == (2, 1)
    consumer.ack(held, body="-NAK")
    assert seqs(consumer.take(3)) == [2, 3, 5]


def test_a_waiting_request_survives_an_update_and_follows_the_new_filter(js):
    s, consumer = backlog(js, 0, filter_subject="s.a")
    sid = consumer.park(batch=2)
    ok(consumer.update(filter_subject="", filter_subjects=["s.b", "s.c"]))
    s.fill("s.a", "s.c", "s.b")
    assert seqs(receive(s.client, sid, 2)) == [2, 3]


def test_a_shorter_ack_wait_applies_to_messages_already_delivered(js):
    _, consumer = backlog(js, 1)
    consumer.one()
    ok(consumer.update(ack_wait=100 * MS))
    assert attempt(consumer.one()) == (2, 1)


def test_lower_limits_on_deliveries_and_pending_acks_apply_to_messages_in_flight(js):
    _, consumer = backlog(js, 4)
    first, second, third = consumer.take(3)
    ok(consumer.update(max_deliver=1, max_ack_pending=1))
    consumer.ack(first, body="-NAK")
    consumer.ack(second)
    assert consumer.available() == []
    consumer.ack(third)
    assert seqs([consumer.one()]) == [4]


def test_a_consumer_made_again_under_the_same_name_starts_afresh(js):
    s, consumer = backlog(js, 2)
    consumer.ack(consumer.take(2)[0])
    ok(consumer.api("DELETE"))
    assert numbering(s.consumer().one()) == (1, 1, 1)


def test_max_consumers_counts_ephemerals_but_does_not_block_updates(js):
    s = stream(js, max_consumers=2)
    consumer, _ = s.consumer(), s.ephemeral(inactive_threshold=60 * SECOND)
    assert error(s.try_consumer("D")) == (400, 10026)
    ok(s.try_consumer())
    ok(consumer.update(description="still allowed"))
    ok(s.update(max_consumers=3))
    s.consumer("D")


def test_a_streams_consumer_limits_are_defaults_and_ceilings(js):
    s = stream(js, consumer_limits={"max_ack_pending": 10, "inactive_threshold": 60 * SECOND})
    assert pick(s.consumer().info("config"), "max_ack_pending", "inactive_threshold") == (10, 60 * SECOND)
    assert error(s.try_consumer("D", max_ack_pending=11)) == (400, 10121)
    assert error(s.try_consumer("D", inactive_threshold=61 * SECOND)) == (400, 10153)
    assert error(s.update(consumer_limits={"max_ack_pending": 5})) == (500, 10069)


def test_pulls_and_unacknowledged_messages_keep_a_consumer_alive_but_asking_about_it_does_not(js):
    s = stream(js)
    s.fill("s.a")
    s.consumer("WORKING", inactive_threshold=SECOND).one()
    polling = s.consumer("POLLING", inactive_threshold=SECOND, deliver_policy="new")
    watched = s.consumer("WATCHED", inactive_threshold=SECOND)
    watch = Stopwatch()
    while "error" not in watched.api("INFO") or watch.seconds < 2.1:
        assert watch.seconds < 8
        assert s.client.next(polling.pull(batch=1, no_wait=True)).status == (404, "No Messages")
        time.sleep(0.1)
    assert s.consumer_names() == ["POLLING", "WORKING"]


def test_clearing_the_inactive_threshold_makes_a_durable_permanent(js):
    s = stream(js)
    ok(s.consumer("KEPT", deliver_subject="out", inactive_threshold=SECOND).update(inactive_threshold=0))
    s.consumer("DOOMED", deliver_subject="out", inactive_threshold=1100 * MS)
    eventually(lambda: "DOOMED" not in s.consumer_names())
    assert s.consumer_names() == ["KEPT"]
