"""Key-Value buckets and object stores, through nats-py."""

import random
import signal

import nats
import pytest
from nats.js.errors import APIError, KeyNotFoundError, KeyWrongLastSequenceError, ObjectNotFoundError

from wire import HOST

TIMEOUT = 20


async def connect(server):
    client = await nats.connect(f"nats://{HOST}:{server.port}", allow_reconnect=False)
    return client, client.jetstream(timeout=TIMEOUT)


@pytest.mark.parametrize("direct", [False, True])
async def test_keys_keep_their_revisions_through_a_crash_and_a_watcher_follows_them(js, direct):
    client, context = await connect(js)
    kv = await context.create_key_value(bucket="SETTINGS", history=3, direct=direct)
    assert await kv.create("colour", b"red") == 1
    assert await kv.update("colour", b"green", last=1) == 2
    with pytest.raises(KeyWrongLastSequenceError):
        await kv.update("colour", b"stale", last=1)
    await kv.put("size", b"large")
    await kv.purge("size")
    await client.close()

    js.restart(signal.SIGKILL)
    client, context = await connect(js)
    kv = await context.key_value("SETTINGS")
    assert [entry.value for entry in await kv.history("colour")] == [b"red", b"green"]
    assert (await kv.get("colour", revision=1)).value == b"red"
    with pytest.raises(KeyNotFoundError):
        await kv.get("size")
    assert await kv.keys() == ["colour"]

    watcher = await kv.watch("colour")
    assert (await watcher.updates(TIMEOUT)).value == b"green"
    assert await watcher.updates(TIMEOUT) is None
    await kv.delete("colour")
    assert (await watcher.updates(TIMEOUT)).operation == "DEL"
    await client.close()


async def test_an_object_is_replaced_read_back_and_sealed(js):
    client, context = await connect(js)
    files, data = await context.create_object_store("FILES"), random.Random(1).randbytes(1_000_000)
    await files.put("report", b"a draft")
    await files.put("gone", b"soon")
    info = await files.put("report", data)
    await files.delete("gone")
    assert (await files.get("report")).data == data
    with pytest.raises(ObjectNotFoundError):
        await files.get("gone")
    assert [found.name for found in await files.list(ignore_deletes=True)] == ["report"]
    assert (await context.stream_info("OBJ_FILES")).state.messages == info.chunks + 2

    await files.seal()
    with pytest.raises(APIError) as refusal:
        await files.put("late", b"no")
    assert refusal.value.err_code == 10109
    await client.close()
