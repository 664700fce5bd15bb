"""The flows of real applications, through nats-py's JetStream API."""

import asyncio
import signal
import time
from contextlib import asynccontextmanager

import nats
import pytest
from nats.js.api import AckPolicy, ConsumerConfig, Header, PubAck, RetentionPolicy, StorageType
from nats.js.errors import APIError, FetchTimeoutError, NoStreamResponseError, NotFoundError

from wire import HOST

TIMEOUT = 20
HEARTBEAT = 1
CLOCK_SLACK = 0.05  # How much earlier than the test's clock the broker's may say that a delay is over.


@asynccontextmanager
async def context(server, **options):
    url = f"nats://{HOST}:{server.port}"
    client = await nats.connect(url, reconnect_time_wait=0.05, max_reconnect_attempts=-1, **options)
    try:
        yield client.jetstream(timeout=TIMEOUT)
    finally:
        await client.close()


@asynccontextmanager
async def orders(server, reconnected_cb=None, **config):
    """A context for a broker that has the stream ORDERS."""
    async with context(server, reconnected_cb=reconnected_cb) as jetstream:
        await jetstream.add_stream(name="ORDERS", subjects=["orders.>"], **config)
        yield jetstream


class Crash:
    """Kills a broker with SIGKILL, starts it again, and waits for the client whose callback is `reconnected`."""

    def __init__(self, server):
        self.server = server
        self.back = asyncio.Event()

    async def reconnected(self):
        self.back.set()

    async def happen(self):
        await asyncio.to_thread(self.server.restart, signal.SIGKILL)
        await self.back.wait()


def numbers(count):
    return [b"%d" % number for number in range(count)]


def payloads(messages):
    return [message.data for message in messages]


async def store(jetstream, subject, texts):
    """Publishes without waiting in between, and returns the sequences."""
    futures = [await jetstream.publish_async(subject, text) for text in texts]
    return [ack.seq for ack in await asyncio.gather(*futures)]


async def state(jetstream):
    return (await jetstream.stream_info("ORDERS")).state


async def pull(subscription, count):
    """A fetch returns what is there, so this repeats it until there are `count` messages."""
    messages = []
    while len(messages) < count:
        messages += await subscription.fetch(count - len(messages), TIMEOUT)
    return messages


async def pushed(subscription, count):
    return [await subscription.next_msg(TIMEOUT) for _ in range(count)]


async def error_code(call):
    with pytest.raises(APIError) as raised:
        await call
    return raised.value.err_code


async def test_streams_are_created_listed_updated_and_deleted(js):
    async with orders(js, metadata={"team": "shop"}) as jetstream:
        await jetstream.add_stream(name="AUDIT", storage=StorageType.MEMORY)
        assert [info.config.name for info in await jetstream.streams_info()] == ["AUDIT", "ORDERS"]
        assert await jetstream.find_stream_name_by_subject("orders.new") == "ORDERS"
        assert (await jetstream.account_info()).streams == 2
        config = (await jetstream.stream_info("ORDERS")).config
        assert (config.storage, config.duplicate_window, config.metadata["team"]) == ("file", 120, "shop")
        await jetstream.add_stream(config)
        assert await error_code(jetstream.add_stream(config, max_msgs=2)) == 10058

        await store(jetstream, "orders.new", numbers(5))
        assert (await jetstream.update_stream(config, max_msgs=2)).state.first_seq == 4
        assert await jetstream.delete_stream("ORDERS")
        assert await error_code(jetstream.stream_info("ORDERS")) == 10059
        with pytest.raises(NoStreamResponseError):
            await jetstream.publish("orders.new")


async def test_consumers_are_created_listed_updated_and_deleted(js):
    async with orders(js) as jetstream:
        await store(jetstream, "orders.new", numbers(3))
        await store(jetstream, "orders.paid", numbers(2))
        await jetstream.add_consumer("ORDERS", durable_name="all")
        created = await jetstream.add_consumer("ORDERS", durable_name="paid", filter_subject="orders.paid")
        assert (await jetstream.add_consumer("ORDERS", created.config, max_deliver=5)).config.max_deliver == 5
        assert {info.name: info.num_pending for info in await jetstream.consumers_info("ORDERS")} == {
            "all": 5,
            "paid": 2,
        }
        assert await jetstream.delete_consumer("ORDERS", "paid")
        assert await error_code(jetstream.consumer_info("ORDERS", "paid")) == 10014


@pytest.mark.parametrize("storage", StorageType)
async def test_publishes_are_acknowledged_in_order(js, storage):
    async with orders(js, storage=storage) as jetstream:
        assert await jetstream.publish("orders.new", b"first") == PubAck("ORDERS", 1)
        assert await store(jetstream, "orders.paid", numbers(1000)) == list(range(2, 1002))
        info = await jetstream.stream_info("ORDERS", subjects_filter=">")
        assert info.state.subjects == {"orders.new": 1, "orders.paid": 1000}


async def test_duplicates_and_failed_guards_store_nothing(js):
    async with orders(js) as jetstream:
        await jetstream.publish("orders.a", headers={Header.MSG_ID: "a"})
        await jetstream.publish("orders.b", headers={Header.MSG_ID: "b"})
        assert await jetstream.publish("orders.a", headers={Header.MSG_ID: "a"}) == PubAck("ORDERS", 1, duplicate=True)
        for guard, wrong, right, code in [
            (Header.EXPECTED_LAST_MSG_ID, "a", "b", 10070),
            (Header.EXPECTED_LAST_SEQUENCE, "2", "3", 10071),
            (Header.EXPECTED_LAST_SUBJECT_SEQUENCE, "1", "4", 10071),
            (Header.EXPECTED_STREAM, "OTHER", "ORDERS", 10060),
        ]:
            assert await error_code(jetstream.publish("orders.a", headers={guard: wrong})) == code
            await jetstream.publish("orders.a", headers={guard: right})
        assert (await state(jetstream)).last_seq == 6


@pytest.mark.parametrize("direct", [False, True])
async def test_stored_messages_are_read_and_deleted(js, direct):
    async with orders(js, allow_direct=direct) as jetstream:
        await jetstream.publish("orders.a", b"first", headers={"Tag": "x"})
        await store(jetstream, "orders.b", [b"second", b"third"])
        first = await jetstream.get_msg("ORDERS", 1, direct=direct)
        assert (first.subject, first.seq, first.data, first.headers["Tag"]) == ("orders.a", 1, b"first", "x")
        assert (await jetstream.get_last_msg("ORDERS", "orders.b", direct=direct)).data == b"third"
        assert await jetstream.delete_msg("ORDERS", 3)
        assert (await jetstream.get_last_msg("ORDERS", "orders.b", direct=direct)).data == b"second"
        with pytest.raises(NotFoundError):
            await jetstream.get_msg("ORDERS", 3, direct=direct)


async def test_a_purge_takes_a_subject_a_sequence_or_a_count_to_keep(js):
    async with orders(js) as jetstream:
        await store(jetstream, "orders.a", numbers(10))
        await store(jetstream, "orders.b", numbers(5))
        for options, left in [
            ({"subject": "orders.b"}, (10, 1)),
            ({"seq": 4}, (7, 4)),
            ({"keep": 2}, (2, 9)),
            ({}, (0, 16)),
        ]:
            assert await jetstream.purge_stream("ORDERS", **options)
            after = await state(jetstream)
            assert (after.messages, after.first_seq) == left


async def test_a_fetch_takes_what_is_there_or_waits(js):
    async with orders(js) as jetstream:
        subscription = await jetstream.pull_subscribe("orders.new", "worker")
        await store(jetstream, "orders.other", [b"skipped"])
        await store(jetstream, "orders.new", [b"a", b"b", b"c"])
        first, second = await subscription.fetch(2, TIMEOUT)
        assert (first.data, second.data, second.subject) == (b"a", b"b", "orders.new")
        meta = second.metadata
        assert (meta.stream, meta.consumer, meta.num_pending) == ("ORDERS", "worker", 1)
        assert (meta.sequence.stream, meta.sequence.consumer) == (3, 2)
        assert payloads(await subscription.fetch(10, TIMEOUT)) == [b"c"]

        waiting = asyncio.create_task(subscription.fetch(1, TIMEOUT))
        while (await subscription.consumer_info()).num_waiting == 0:
            await asyncio.sleep(0.01)
        await store(jetstream, "orders.new", [b"d"])
        assert payloads(await waiting) == [b"d"]


async def test_heartbeats_tell_an_idle_consumer_from_a_silent_broker(js):
    async with orders(js) as jetstream:
        subscription = await jetstream.pull_subscribe("orders.new", "worker")
        # Without a heartbeat, the library raises a plain TimeoutError.
        with pytest.raises(FetchTimeoutError):
            await subscription.fetch(5, timeout=2.5 * HEARTBEAT, heartbeat=HEARTBEAT)
        await store(jetstream, "orders.new", [b"late"])
        assert payloads(await pull(subscription, 1)) == [b"late"]


async def test_a_backlog_is_pushed_under_flow_control(js):
    backlog = [number.ljust(16 << 10) for number in numbers(500)]
    async with orders(js) as jetstream:
        await store(jetstream, "orders.new", backlog)
        config = ConsumerConfig(ack_policy=AckPolicy.ALL)
        subscription = await jetstream.subscribe("orders.>", config=config, flow_control=True, idle_heartbeat=HEARTBEAT)
        messages = await pushed(subscription, len(backlog))
        assert payloads(messages) == backlog
        await messages[-1].ack_sync(TIMEOUT)
        info = await subscription.consumer_info()
        assert (info.push_bound, info.num_ack_pending) == (True, 0)


async def test_queue_subscribers_share_a_push_consumer(js):
    done = asyncio.Queue()
    async with orders(js) as jetstream, context(js) as other:
        for member in (jetstream, other):
            await member.subscribe("orders.new", queue="workers", cb=done.put)
        await store(jetstream, "orders.new", numbers(300))
        assert sorted(payloads([await done.get() for _ in range(300)])) == sorted(numbers(300))


async def test_an_ordered_consumer_resumes_after_a_crash(js):
    crash, texts = Crash(js), numbers(200)
    async with orders(js, crash.reconnected) as jetstream:
        await store(jetstream, "orders.new", texts[:100])
        subscription = await jetstream.subscribe("orders.>", ordered_consumer=True, idle_heartbeat=HEARTBEAT)
        assert payloads(await pushed(subscription, 100)) == texts[:100]
        await crash.happen()
        await store(jetstream, "orders.new", texts[100:])
        assert payloads(await pushed(subscription, 100)) == texts[100:]


async def test_each_kind_of_ack_has_its_effect(js):
    delay = 0.3
    async with orders(js) as jetstream:
        await store(jetstream, "orders.new", [b"ack", b"term", b"nak", b"delay"])
        subscription = await jetstream.pull_subscribe("orders.new", "worker")
        acked, terminated, refused, delayed = await pull(subscription, 4)
        start = time.monotonic()
        await acked.ack()
        await terminated.term()
        await refused.nak()
        await delayed.nak(delay)
        again = await pull(subscription, 2)
        assert time.monotonic() - start >= delay - CLOCK_SLACK
        assert [(message.data, message.metadata.num_delivered) for message in again] == [(b"nak", 2), (b"delay", 2)]
        for message in again:
            await message.ack_sync(TIMEOUT)
        info = await subscription.consumer_info()
        assert (info.num_ack_pending, info.ack_floor.stream_seq) == (0, 4)


async def test_in_progress_restarts_the_ack_wait(js):
    ack_wait = 2
    async with orders(js) as jetstream:
        await store(jetstream, "orders.new", [b"slow"])
        subscription = await jetstream.pull_subscribe("orders.new", "worker", config=ConsumerConfig(ack_wait=ack_wait))
        (message,) = await pull(subscription, 1)
        await asyncio.sleep(ack_wait / 8)
        start = time.monotonic()
        await message.in_progress()
        assert payloads(await pull(subscription, 1)) == [b"slow"]
        assert time.monotonic() - start >= ack_wait - CLOCK_SLACK


async def test_workers_empty_a_work_queue(js):
    async def work():
        async with context(js) as worker:
            subscription = await worker.pull_subscribe("orders.new", "workers")
            messages = await pull(subscription, 50)
            for message in messages:
                await message.ack_sync(TIMEOUT)
            return payloads(messages)

    async with orders(js, retention=RetentionPolicy.WORK_QUEUE) as jetstream:
        await jetstream.add_consumer("ORDERS", durable_name="workers", filter_subject="orders.new")
        assert (
            await error_code(jetstream.add_consumer("ORDERS", durable_name="rival", filter_subject="orders.*")) == 10100
        )
        shares = asyncio.gather(*(work() for _ in range(4)))
        await store(jetstream, "orders.new", numbers(200))
        assert sorted(job for share in await shares for job in share) == sorted(numbers(200))
        assert (await state(jetstream)).messages == 0


async def test_confirmed_work_survives_a_crash(js):
    crash, jobs = Crash(js), numbers(20)
    async with orders(js, crash.reconnected, retention=RetentionPolicy.WORK_QUEUE) as jetstream:
        subscription = await jetstream.pull_subscribe("orders.new", "worker", config=ConsumerConfig(ack_wait=2))
        for job in jobs:
            await jetstream.publish("orders.new", job, headers={Header.MSG_ID: job.decode()})
        for message in (await pull(subscription, 10))[:5]:
            await message.ack_sync(TIMEOUT)
        await crash.happen()

        retry = await jetstream.publish("orders.new", headers={Header.MSG_ID: "19"})
        assert retry == PubAck("ORDERS", 20, duplicate=True)
        left = set()
        while len(left) < 15:
            (message,) = await pull(subscription, 1)
            left.add(message.data)
            await message.ack_sync(TIMEOUT)
        assert left == set(jobs[5:])
        assert await store(jetstream, "orders.new", [b"next"]) == [21]
