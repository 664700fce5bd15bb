"""JetStream settings that corelay refuses, and those that only corelay has."""

import json
import signal

import pytest

from jetstream_helpers import SECOND, Stream, both_storages, error, ok, restart, seqs, stream

SWITCHES = ["sealed", "mirror_direct", "allow_rollup_hdrs", "allow_msg_ttl", "allow_msg_counter", "allow_msg_schedules"]
CAPS = {"memory": 50_000, "file": 80_000}


@pytest.fixture
def extended(start):
    """A broker whose `jetstream` block has the three extension keys and nothing else."""
    caps = f"max_memory_stream_bytes: {CAPS['memory']}\nmax_file_stream_bytes: {CAPS['file']}"
    return start(config=f"jetstream {{\n{caps}\nmax_dedup_pending: 300\n}}")


def test_a_setting_that_needs_a_cluster_is_refused_and_changes_nothing(js):
    existing = stream(js, "EXISTING")
    config = existing.info()["config"]
    placement = {"cluster": "east"}
    for refusal in [Stream(existing.client).create(placement=placement), existing.update(placement=placement)]:
        assert error(refusal) and "placement" in refusal["error"]["description"], refusal
    assert error(existing.update(num_replicas=2)) == (500, 10074)
    assert (existing.client.api("STREAM.NAMES")["streams"], existing.info()["config"]) == (["EXISTING"], config)


def test_the_defaults_that_clients_spell_out_are_accepted(js):
    switches = dict.fromkeys(SWITCHES, False)
    empty = {"mirror": None, "sources": [], "placement": {"cluster": "", "tags": []}, "consumer_limits": {}}
    s = stream(js, compression="none", first_seq=0, subject_delete_marker_ttl=0, persist_mode="default", **switches)
    ok(s.update(**empty))
    s.fill("s.a")
    priority = {"priority_policy": "none", "priority_groups": [], "priority_timeout": 0}
    consumer = s.consumer(replay_policy="instant", pause_until=None, direct=False, sourcing=False, **priority)
    assert seqs([consumer.one()]) == [1]


@both_storages
def test_a_stream_without_max_bytes_never_grows_past_the_cap(extended, storage):
    s = stream(extended, storage=storage)
    for seq in range(1, 101):
        assert s.publish("s.a", bytes(2000))["seq"] == seq
        assert s.state("bytes") <= CAPS[storage]
    assert s.state("bytes") > CAPS[storage] - 2100


@both_storages
def test_the_cap_is_per_stream_and_discard_new_refuses_at_it(extended, storage):
    for name in "ab":
        s = stream(extended, name, storage=storage, discard="new")
        ok(s.publish(f"{name}.x", bytes(CAPS[storage] - 1000)))
        assert error(s.publish(f"{name}.x", bytes(2000))) == (503, 10077)


def test_max_bytes_above_the_cap_is_refused_and_creating_stays_idempotent(extended):
    s = stream(extended)
    ok(s.create(subjects=["s.>"]))
    assert error(s.update(max_bytes=CAPS["file"] + 1))
    assert error(Stream(s.client, "T").create(max_bytes=CAPS["file"] + 1))
    ok(s.update(max_bytes=CAPS["file"]))


def test_max_dedup_pending_is_the_default_window_in_seconds(extended):
    windows = [stream(extended), stream(extended, "T", duplicate_window=SECOND)]
    assert [s.info()["config"]["duplicate_window"] for s in windows] == [300 * SECOND, SECOND]


def test_msg_id_deduplicates_with_max_dedup_pending_and_across_a_kill(extended):
    s, duplicate = stream(extended), {"stream": "S", "seq": 1, "duplicate": True}
    assert s.publish("s.a", "x", {"Msg-ID": "one"}) == {"stream": "S", "seq": 1}
    assert s.publish("s.a", "x", {"Msg-ID": "one"}) == s.publish_id("s.a", "one") == duplicate
    restart(extended, signal.SIGKILL, s)
    assert s.publish("s.a", "x", {"Msg-ID": "one"}) == duplicate


def test_msg_id_is_an_ordinary_header_otherwise(js):
    s = stream(js)
    assert [s.publish("s.a", "x", {"Msg-ID": "one"})["seq"] for _ in range(2)] == [1, 2]


def test_an_async_stream_can_be_made_as_the_cli_makes_it_and_survives_a_kill(js):
    s = Stream(js.client())
    config = json.dumps({"name": "S", "subjects": ["s.>"], "persist_mode": "async"})
    ok(s.client.request("$JS.API.STREAM.CREATE.S", config, {"Nats-Required-Api-Level": "2"}).json())
    s.fill("s.a", "s.b")
    restart(js, signal.SIGKILL, s)
    assert (s.info()["config"]["persist_mode"], s.stored()) == ("async", [1, 2])
