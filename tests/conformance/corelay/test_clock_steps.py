"""A step of the time of day changes no duration, and timestamps follow it."""

import contextlib
import signal
import time

import pytest

from fault_helpers import PATIENCE, broker, shim
from jetstream_helpers import SECOND, nanos, ok, restart, seqs, stream
from wire import eventually

HOUR = 3600 * SECOND


@pytest.fixture
def server(tmp_path):
    with broker(tmp_path, wrapper=shim(tmp_path)) as server:
        yield server


def hours_ahead(handle):
    return round((nanos(handle.info()["ts"]) - time.time_ns()) / HOUR)


@contextlib.contextmanager
def a_day_ahead(folder, *handles):
    """Each shard notices a step by itself, so this waits for every stream."""
    (folder / "jump").touch()
    eventually(lambda: all(hours_ahead(it) == 24 for it in handles), PATIENCE)
    yield
    (folder / "jump").unlink()
    eventually(lambda: all(hours_ahead(it) == 0 for it in handles), PATIENCE)


def test_a_jump_ahead_ends_no_age_ttl_window_or_wait_even_across_a_restart(server, tmp_path):
    s = stream(server, max_age=2 * HOUR, duplicate_window=HOUR, allow_msg_ttl=True)
    consumer = s.consumer(ack_wait=HOUR, inactive_threshold=HOUR)
    ok(s.publish_id("s.a", "one"))
    ok(s.publish("s.b", "x", {"Nats-TTL": "1h"}))
    assert seqs(consumer.available()) == [1, 2]

    def check():
        assert s.stored() == [1, 2]
        assert s.publish_id("s.a", "one")["duplicate"]
        assert consumer.available(100) == []

    with a_day_ahead(tmp_path, s):
        check()
        restart(server, signal.SIGKILL, s, consumer)
        check()
    check()
    restart(server, signal.SIGKILL, s, consumer)
    check()


def test_what_came_during_a_jump_expires_on_time_and_later_timestamps_are_true(server, tmp_path):
    s, timed = stream(server, max_age=2 * SECOND), stream(server, "TIMED", allow_msg_ttl=True)
    consumer = timed.consumer(ack_wait=2 * SECOND, filter_subject="timed.kept")
    with a_day_ahead(tmp_path, s, timed):
        ok(s.publish_id("s.a", "one"))
        ok(timed.publish("timed.brief", "x", {"Nats-TTL": "2s"}))
        timed.fill("timed.kept")
        consumer.one()
    timed.fill("timed.later")
    assert abs(nanos(timed.get(3)["time"]) - time.time_ns()) < HOUR
    eventually(lambda: s.stored() == [] and timed.stored() == [2, 3], PATIENCE)
    assert s.publish_id("s.a", "one") == {"stream": "S", "seq": 2}
    assert seqs([timed.client.next(consumer.pull(batch=1), PATIENCE)]) == [2]


def test_schedules_keep_their_pace_and_a_pause_its_end(server, tmp_path):
    s = stream(server, allow_msg_schedules=True)
    for name, pattern in [("rare", "@every 1h"), ("often", "@every 1s"), ("cron", "* * * * * *")]:
        ok(s.publish(f"s.plan.{name}", "x", {"Nats-Schedule": pattern, "Nats-Schedule-Target": f"s.due.{name}"}))
    paused = s.consumer(pause_until=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + 3600)))

    def fired(name):
        return s.info(subjects_filter=">")["state"]["subjects"].get(f"s.due.{name}", 0)

    with a_day_ahead(tmp_path, s):
        before = fired("cron")
        eventually(lambda: fired("cron") > before, PATIENCE)
    often, cron = fired("often"), fired("cron")
    eventually(lambda: fired("often") > often and fired("cron") > cron, PATIENCE)
    assert fired("rare") == 0
    assert paused.info("paused") and paused.available(100) == []
