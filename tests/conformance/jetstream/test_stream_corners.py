"""Stream settings, state and limits at their edges."""

import time

import pytest

from jetstream_helpers import MS, SECOND, Stream, both_storages, error, meta, nanos, ok, pick, stream
from wire import eventually

FULL = (503, 10077)


def test_settings_out_of_range_are_refused(js):
    s = Stream(js.client())
    for config in [
        {"max_age": -1},
        {"max_age": 99 * MS},
        {"duplicate_window": -1},
        {"duplicate_window": 99 * MS},
        {"description": "x" * 4097},
        {"metadata": {"k": "x" * 140_000}},
        {"subjects": [""]},
        {"subjects": ["a b"]},
        {"subjects": ["a.>.b"]},
        {"subjects": ["$JS.API.>"]},
        {"subjects": ["$SYS.>"]},
        {"subjects": ["*.a"]},
    ]:
        assert error(s.create(**config)) == (500, 10052), str(config)[:40]
    assert error(s.create(num_replicas=-1)) == (400, 10133)
    assert s.client.api("INFO")["streams"] == 0


def test_names_are_case_sensitive_and_may_hold_anything_but_separators(js):
    client = js.client()
    names = ["a", "A", "café", "100%s", 'q"uote', "$x:y", "n" * 255]
    for number, name in enumerate(names):
        s = Stream(client, name)
        ok(s.create(subjects=[f"s.{number}"]))
        assert s.publish(f"s.{number}") == {"stream": name, "seq": 1}
        assert meta(s.consumer(name).one())[:2] == (name, name)
    assert client.api("STREAM.NAMES")["streams"] == sorted(names)
    assert error(Stream(client, "n" * 256).create()) == (500, 10052)
    assert error(Stream(client, "a/b").create()) == error(Stream(client, "a\\b").create()) == (400, 10128)


def test_nulls_zeros_and_other_negative_limits_mean_the_default(js):
    nulls = dict.fromkeys(["subjects", "metadata", "placement", "mirror", "sources", "republish", "description"])
    s = Stream(js.client())
    config = ok(s.create(max_msgs=-7, max_bytes=0, max_msg_size=None, num_replicas=0, **nulls))["config"]
    assert pick(config, "subjects", "max_msgs", "max_bytes", "max_msg_size", "num_replicas") == (["S"], -1, -1, -1, 1)
    assert ok(s.create())["config"] == config


def test_a_pedantic_request_is_refused_rather_than_adjusted(js):
    s = Stream(js.client())
    assert error(s.create(pedantic=True, max_msgs=-7)) == (400, 10157)
    assert error(s.create(pedantic=True, max_age=SECOND)) == (400, 10157)
    assert "pedantic" not in ok(s.create(pedantic=True))["config"]
    request = {"stream_name": "S", "pedantic": True, "config": {"ack_wait": SECOND, "backoff": [2 * SECOND]}}
    assert error(s.client.api("CONSUMER.CREATE.S", request)) == (400, 10157)


def test_metadata_is_replaced_whole_and_reserved_keys_do_not_make_a_stream_differ(js):
    def own(config):
        return {key: value for key, value in config.get("metadata", {}).items() if not key.startswith("_nats.")}

    s = stream(js, metadata={"team": "café", "tier": "1"})
    ok(s.create(subjects=["s.>"], metadata={"tier": "1", "team": "café", "_nats.ver": "2.11.0", "_nats.level": "1"}))
    assert error(s.create(subjects=["s.>"], metadata={"tier": "1"})) == (400, 10058)
    assert own(ok(s.update(metadata={"tier": "2"}))["config"]) == {"tier": "2"}
    assert own(ok(s.consumer(metadata={"a": "1"}).update(metadata={"b": "2"}))["config"]) == {"b": "2"}


def test_a_refused_update_changes_nothing_and_an_accepted_one_frees_the_old_subjects(js):
    s, _ = stream(js), stream(js, "T")
    s.fill("s.a", "s.a")
    before = s.info()
    assert error(s.update(subjects=["new", "t.a"], max_msgs=1)) == (400, 10065)
    assert error(s.update(name="T")) == (400, 10056)
    assert pick(s.info(), "config", "state") == pick(before, "config", "state")
    assert s.client.request("new").status == (503, "")
    assert ok(s.update(subjects=["s.a"]))["created"] == before["created"]
    s.sibling("U", subjects=["s.b"])
    assert [s.publish(subject)["stream"] for subject in ["s.a", "s.b"]] == ["S", "U"]


@both_storages
def test_first_ts_follows_the_first_message_and_last_ts_outlives_the_last(js, storage):
    s = stream(js, storage=storage)
    s.fill("s.a", "s.b", "s.c")
    times = [s.get(seq)["time"] for seq in (1, 2, 3)]
    ok(s.remove(1))
    ok(s.remove(3))
    assert s.state("first_ts", "last_ts", "num_deleted", "num_subjects") == (times[1], times[2], 1, 1)
    ok(s.remove(2))
    assert s.state("first_seq", "last_seq", "num_deleted", "num_subjects") == (4, 3, None, None)
    assert nanos(s.state("last_ts")) == nanos(times[2])


@both_storages
def test_gaps_stop_counting_once_the_first_sequence_passes_them(js, storage):
    s = stream(js, storage=storage)
    s.fill(*["s.a"] * 8)
    for seq in (2, 4, 5, 7):
        ok(s.remove(seq))
    assert s.info(deleted_details=True)["state"]["deleted"] == [2, 4, 5, 7]
    assert s.purge(seq=4)["purged"] == 2
    assert s.state("first_seq", "num_deleted") == (6, 1)


@both_storages
def test_purge_keeps_messages_not_sequences_and_takes_wildcards(js, storage):
    s = stream(js, storage=storage)
    s.fill(*["s.a"] * 6)
    ok(s.remove(5))
    assert (s.purge(filter="s.>", keep=3)["purged"], s.stored()) == (2, [3, 4, 6])
    assert s.purge(seq=2)["purged"] == 0
    assert (s.purge(filter=">")["purged"], s.span()) == (3, (0, 7, 6))


@both_storages
def test_max_msgs_counts_messages_not_sequences(js, storage):
    s = stream(js, storage=storage, max_msgs=3)
    s.fill(*["s.a"] * 3)
    ok(s.remove(2))
    s.fill("s.a")
    assert s.stored() == [1, 3, 4]
    s.fill("s.a")
    assert s.span() == (3, 3, 5)


@both_storages
@pytest.mark.parametrize("discard", ["old", "new"])
def test_replacing_a_subjects_message_in_a_full_stream_costs_no_other_subject(js, storage, discard):
    s = stream(js, storage=storage, discard=discard, max_msgs=2, max_msgs_per_subject=1)
    s.fill("s.a", "s.b", "s.b")
    assert s.stored() == [1, 3]


@both_storages
def test_under_discard_new_a_subjects_message_is_replaced_only_if_the_bytes_fit(js, storage):
    s = stream(js, storage=storage, discard="new", max_bytes=500, max_msgs_per_subject=1)
    for subject in ["s.a", "s.b", "s.b"]:
        ok(s.publish(subject, "x" * 200))
    assert error(s.publish("s.b", "x" * 400)) == FULL
    assert s.stored() == [1, 3]


@both_storages
def test_a_shorter_max_age_counts_from_when_each_message_was_stored(js, storage):
    s = stream(js, storage=storage, max_age=3600 * SECOND, duplicate_window=100 * MS)
    s.fill("s.a")
    ok(s.update(max_age=100 * MS))
    eventually(lambda: s.state("messages") == 0)
    ok(s.update(max_age=0))
    s.fill("s.a")
    time.sleep(0.3)
    assert s.stored() == [2]


def test_a_shorter_duplicate_window_applies_to_ids_already_seen(js):
    s = stream(js)
    ok(s.publish_id("s.a", "one"))
    ok(s.update(duplicate_window=100 * MS))
    eventually(lambda: s.publish_id("s.a", "one") == {"stream": "S", "seq": 2})


def test_deny_delete_and_deny_purge_stop_neither_limits_nor_deleting_the_stream(js):
    s = stream(js, deny_delete=True, deny_purge=True, max_msgs=1)
    s.fill("s.a", "s.a")
    assert s.stored() == [2]
    ok(s.api("DELETE"))
