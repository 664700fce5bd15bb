"""The corners of direct gets for several messages."""

import json

from jetstream_helpers import bodies, both_storages, ok, pick, stream


def numbers(messages):
    return [int(msg.headers["Nats-Sequence"]) for msg in messages]


@both_storages
def test_batches_and_multi_last_keep_to_their_bounds(js, storage):
    s = stream(js, allow_direct=True, storage=storage)
    s.fill("s.a", "s.b", "s.a", "s.c", "s.b", "s.a")
    times = {seq: s.get(seq)["time"] for seq in (1, 3, 5)}
    for request, expected, pending in [
        ({"seq": 1, "batch": 9, "max_bytes": 5}, [1, 2], "4"),
        ({"seq": 2, "batch": 1}, [2], "4"),
        ({"start_time": times[3], "next_by_subj": "s.*", "batch": 2}, [3, 4], "2"),
        ({"seq": 2, "next_by_subj": "s.a", "batch": 1}, [3], "1"),
        ({"multi_last": ["s.a", "s.*", "s.a"]}, [4, 5, 6], "0"),
        ({"multi_last": ["s.*"], "batch": 2}, [4, 5], "1"),
        ({"multi_last": ["s.*"], "seq": 5}, [5, 6], "0"),
        ({"multi_last": ["s.*"], "max_bytes": 1}, [4], "2"),
        ({"multi_last": ["s.*"], "up_to_seq": 3}, [2, 3], "0"),
        ({"multi_last": ["s.*"], "up_to_time": times[5]}, [2, 3, 4], "0"),
    ]:
        messages, end = s.direct_batch(**request)
        assert (numbers(messages), end.status) == (expected, (204, "EOB")), request
        assert pick(end.headers, "Nats-Num-Pending", "Nats-Last-Sequence") == (pending, str(expected[-1])), request

    messages, end = s.direct_batch(seq=5, batch=5, no_hdr=True)
    assert (bodies(messages), [msg.headers for msg in messages]) == (["5", "6"], [{}, {}])
    assert s.direct(multi_last=["s.*"], up_to_time=times[1]).status == (404, "No Results")
    assert s.direct(multi_last=["s.*"], up_to_time=times[5], up_to_seq=1).status == (408, "Bad Request")
    ok(s.remove(3))
    assert numbers(s.direct_batch(multi_last=["s.a"], up_to_seq=5)[0]) == [1]


def test_multi_last_refuses_more_than_1024_subjects_and_a_batch_has_no_such_limit(js):
    s = stream(js, allow_direct=True)
    for number in range(1024):
        s.client.pub(f"s.{number}", "x")
    assert len(s.direct_batch(multi_last=["s.>"])[0]) == 1024
    ok(s.publish("s.more"))
    assert s.client.request("$JS.API.DIRECT.GET.S", json.dumps({"multi_last": ["s.>"]})).status[0] == 413
    assert numbers(s.direct_batch(seq=1, batch=5000)[0]) == list(range(1, 1026))
