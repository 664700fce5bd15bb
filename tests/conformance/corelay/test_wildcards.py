"""Requests with wildcards among enough subjects that the broker uses its index, and the headers of what it sends on."""

import signal

import pytest

from jetstream_helpers import SECOND, Stream, both_storages, error, ok, restart, seqs, stream
from wire import Msg, Server, eventually

ENTITIES = 700
ROLLUP = {"Nats-Rollup": "sub"}


def filled(server: Server, storage: str = "file", **config: object) -> tuple[Stream, dict[int, str]]:
    """A stream, and the subject of each of its messages."""
    s = stream(server, storage=storage, allow_direct=True, **config)
    subjects = [
        f"s.{number}.{'rare' if number % 300 == 7 else kind}" for kind in "aba" for number in range(ENTITIES)
    ] + ["s.7.rare.deep", "s.7"]
    s.client.send("".join(f"PUB {subject} 1\r\nx\r\n" for subject in subjects))
    eventually(lambda: s.state("messages") == len(subjects))
    return s, dict(enumerate(subjects, 1))


def matches(pattern: str, subject: str) -> bool:
    wanted, tokens = pattern.split("."), subject.split(".")
    fits = len(tokens) >= len(wanted) if wanted[-1] == ">" else len(tokens) == len(wanted)
    return fits and all(one in ("*", ">", token) for one, token in zip(wanted, tokens, strict=False))


def sequences(messages: list[Msg]) -> list[int]:
    return [int(msg.headers["Nats-Sequence"]) for msg in messages]


@pytest.mark.parametrize("pattern", ["s.7.*", "s.*.rare", "*.307.>", "s.*", "s.*.rare.>", "s.*.b"])
def test_every_request_finds_just_what_matches_after_a_restart(js, pattern):
    s, stored = filled(js)
    restart(js, signal.SIGKILL, s)
    matching = [seq for seq, subject in stored.items() if matches(pattern, subject)]
    latest = {stored[seq]: seq for seq in matching}
    later = [seq for seq in matching if seq >= 1000]

    assert s.get(last_by_subj=pattern)["seq"] == matching[-1]
    assert s.get(1000, next_by_subj=pattern)["seq"] == later[0]
    assert sequences(s.direct_batch(multi_last=[pattern, pattern])[0]) == sorted(latest.values())
    listed = s.info(subjects_filter=pattern, offset=1)
    assert (listed["total"], list(listed["state"].get("subjects", []))) == (len(latest), sorted(latest)[1:])
    for policy, expected in [
        ({"deliver_policy": "all"}, matching),
        ({"deliver_policy": "last"}, matching[-1:]),
        ({"deliver_policy": "last_per_subject"}, sorted(latest.values())),
        ({"deliver_policy": "by_start_sequence", "opt_start_seq": 1000}, later),
    ]:
        consumer = s.ephemeral(filter_subject=pattern, **policy)
        assert (consumer.info("num_pending"), seqs([consumer.one()])) == (len(expected), expected[:1]), policy
    assert ok(s.purge(filter=pattern))["purged"] == len(matching)
    assert error(s.api("MSG.GET", {"last_by_subj": pattern})) == (404, 10037)


@both_storages
def test_pages_count_what_is_left_while_messages_come_and_go(js, storage):
    s, stored = filled(js, storage)
    start = 1
    while left := [seq for seq, subject in stored.items() if seq >= start and subject.endswith(".a")]:
        page, end = s.direct_batch(seq=start, next_by_subj="s.*.a", batch=200)
        assert (sequences(page), int(end.headers["Nats-Num-Pending"])) == (left[:200], len(left[200:]))
        start = sequences(page)[-1] + 1
        for seq in [left[0], *left[200::400]]:
            ok(s.remove(seq))
            del stored[seq]
        if len(left) > 200:
            stored[ok(s.publish("s.new.a"))["seq"]] = "s.new.a"


def test_a_rollup_on_a_wildcard_holds_after_a_kill_and_spares_what_follows(js):
    s, stored = filled(js, allow_rollup_hdrs=True)
    consumer = s.consumer(filter_subject="s.*.a")
    ok(Stream(js.client(pedantic=False)).publish("s.*.a", "", ROLLUP))
    ok(s.publish("s.1.a"))
    restart(js, signal.SIGKILL, s, consumer)
    assert s.info(subjects_filter="s.*.a")["state"]["subjects"] == {"s.*.a": 1, "s.1.a": 1}
    assert s.state("messages") == sum(not matches("s.*.a", subject) for subject in stored.values()) + 2
    assert consumer.info("num_pending") == 2


def test_the_marker_of_a_message_on_a_wildcard_subject_removes_no_other_from_a_mirror(js):
    s = stream(js, allow_msg_ttl=True, subject_delete_marker_ttl=SECOND)
    mirror = s.sibling("M", mirror={"name": "S"}, allow_rollup_hdrs=True)
    s.fill("s.a")
    ok(Stream(js.client(pedantic=False)).publish("s.*", "", {"Nats-TTL": "1"}))
    eventually(lambda: mirror.state("last_seq") == 3)
    assert mirror.stored() == [1, 3]


def test_a_republish_of_a_republished_message_has_each_header_once(js):
    s = stream(js, republish={"src": "s.>", "dest": "t.>", "headers_only": True})
    s.sibling("T", subjects=["t.>"], republish={"src": "t.>", "dest": "out.>", "headers_only": True})
    sid = s.client.sub("out.>")
    ok(s.publish("s.a", "body", {"Own": "kept"}))
    copy = s.client.next(sid)
    names = [line.split(":")[0] for line in copy.raw_headers.decode().split("\r\n")[1:] if line]
    assert len(names) == len(set(names))
    expected = {"Own": "kept", "Nats-Stream": "T", "Nats-Subject": "t.a", "Nats-Sequence": "1", "Nats-Msg-Size": "0"}
    assert {name: copy.headers[name] for name in expected} == expected


@pytest.mark.parametrize("malformed", ["s.", "s..a", ".", "s.>.a", "s. a"])
def test_no_kind_of_get_finds_a_malformed_subject(js, malformed):
    s = stream(js, allow_direct=True)
    s.fill("s.a", "s.a.a")
    for request in [{"last_by_subj": malformed}, {"seq": 1, "next_by_subj": malformed}]:
        assert error(s.api("MSG.GET", request)) == (404, 10037)
        assert s.direct(**request).status == (404, "Message Not Found")
    assert s.direct(seq=1, batch=2, next_by_subj=malformed).status == (404, "Message Not Found")
