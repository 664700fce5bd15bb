"""A bucket with enough keys that the broker looks ahead in its gets and puts."""

import random
import signal

import pytest

from jetstream_helpers import bucket, restart

KEYS = 4200


@pytest.mark.parametrize("cache_size", ["64MB", "20KB"])
def test_pipelined_gets_see_each_earlier_put_whether_or_not_it_is_cached(start, tmp_path, cache_size):
    server = start(config=f'jetstream {{ store_dir: "{tmp_path}", cache_size: {cache_size} }}')
    kv, values, choose = bucket(server, history=1), {}, random.Random(1)

    def put(key):
        values[key] = b"%d " % choose.getrandbits(32) * choose.choice([1, 1, 1, 10, 100])
        kv.client.pub(f"$KV.B.{key}", values[key])

    for key in range(KEYS):
        put(key)
    assert kv.state("num_subjects") == KEYS
    restart(server, signal.SIGKILL, kv)

    (inbox, sid), expected = kv.client.inbox(), []
    for _ in range(1000):
        key = choose.randrange(KEYS + 100)
        for is_put in choose.choice([[False], [False], [True, False], [False, True]]):
            if is_put:
                put(key)
            else:
                kv.client.pub(f"$JS.API.DIRECT.GET.KV_B.$KV.B.{key}", b"", inbox)
                expected.append(values.get(key, b""))
    assert [kv.client.next(sid).data for _ in expected] == expected
    assert "lost" not in kv.state()
