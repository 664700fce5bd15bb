"""The flows of real applications, through nats-py."""

import asyncio
from contextlib import asynccontextmanager
from itertools import chain

import nats
import pytest
from nats.errors import MaxPayloadError, NoRespondersError

from wire import HOST

TIMEOUT = 20


@asynccontextmanager
async def connections(server, count, **options):
    clients = [await nats.connect(f"nats://{HOST}:{server.port}", **options) for _ in range(count)]
    try:
        yield clients
    finally:
        for client in clients:
            await client.close()


async def flush(*clients):
    """Flushes in turn: with publishers first, the clients after them have received everything."""
    for client in clients:
        # nats-py writes its PING ahead of the commands that it has buffered, so only the second covers them.
        await client.flush()
        await client.flush()


async def subscribe(client, subject, **options):
    subscription = await client.subscribe(subject, **options)
    await flush(client)
    return subscription


async def waiting(subscription):
    """The payloads that have arrived."""
    return [(await subscription.next_msg(TIMEOUT)).data for _ in range(subscription.pending_msgs)]


async def serve(client, subject, prefix):
    async def answer(request):
        await request.respond(prefix + request.data)

    await subscribe(client, subject, cb=answer)


def numbers(count):
    return [b"%05d" % number for number in range(count)]


async def test_wildcards_select_subjects(server):
    async with connections(server, 2) as (publisher, listener):
        star, tail = await subscribe(listener, "orders.*"), await subscribe(listener, "orders.>")
        for subject in ["orders", "orders.new", "orders.eu.new", "other.new"]:
            await publisher.publish(subject, subject.encode())
        await flush(publisher, listener)
        assert await waiting(star) == [b"orders.new"]
        assert await waiting(tail) == [b"orders.new", b"orders.eu.new"]


async def test_headers_arrive(server):
    async with connections(server, 2) as (publisher, listener):
        subscription = await subscribe(listener, "a")
        await publisher.publish("a", b"body", headers={"Trace-Id": "7", "via": "one two"})
        msg = await subscription.next_msg(TIMEOUT)
        assert (msg.headers, msg.data) == ({"Trace-Id": "7", "via": "one two"}, b"body")


@pytest.mark.parametrize("old_style", [False, True], ids=["shared inbox", "inbox per request"])
async def test_concurrent_requests_get_their_own_answers(server, old_style):
    async with connections(server, 2) as (responder, client):
        await serve(responder, "greet", b"hello ")
        requests = (client.request("greet", number, TIMEOUT, old_style) for number in numbers(200))
        replies = await asyncio.gather(*requests)
        assert [reply.data for reply in replies] == [b"hello " + number for number in numbers(200)]


async def test_a_request_nobody_hears_fails_at_once(server):
    async with connections(server, 1) as (client,):
        with pytest.raises(NoRespondersError):
            await client.request("help", timeout=TIMEOUT)


async def test_a_scattered_request_gathers_every_answer(server):
    async with connections(server, 6) as (client, *responders):
        for responder, name in zip(responders, numbers(5), strict=True):
            await serve(responder, "census", name)
        answers = await client.subscribe(client.new_inbox())
        await client.publish("census", reply=answers.subject)
        assert sorted([(await answers.next_msg(TIMEOUT)).data for _ in range(5)]) == numbers(5)


async def test_a_queue_group_shares_the_work(server):
    async with connections(server, 5) as (publisher, *members):
        subscriptions = [await subscribe(member, "jobs", queue="workers") for member in members]
        for job in numbers(1000):
            await publisher.publish("jobs", job)
        await flush(publisher, *members)
        shares = [await waiting(subscription) for subscription in subscriptions]
        assert all(shares)
        assert sorted(chain(*shares)) == numbers(1000)


async def test_auto_unsubscribe_ends_the_subscription_at_the_broker(server):
    async with connections(server, 2) as (publisher, listener):
        subscription = await listener.subscribe("a")
        await subscription.unsubscribe(limit=3)
        await flush(listener)
        for number in numbers(10):
            await publisher.publish("a", number)
        await flush(publisher, listener)
        assert await waiting(subscription) == numbers(3)
        # The library hides extra messages from the subscription, but still counts them.
        assert listener.stats["in_msgs"] == 3


async def test_workers_that_drain_finish_their_backlogs_and_leave_the_rest(server):
    """nats-py's drain sends its PING ahead of its UNSUB, so it can drop a job published between the two.

    The publisher therefore rests during each drain, while the workers still have jobs to do.
    """
    jobs, done = numbers(20_000), []

    async def work(job):
        await asyncio.sleep(0)
        done.append(job.data)

    async with connections(server, 5) as (publisher, *workers):
        for worker in workers:
            await subscribe(worker, "jobs", queue="workers", cb=work)
        for index, worker in enumerate(workers):
            for job in jobs[index::4]:
                await publisher.publish("jobs", job)
            await flush(publisher)
            await worker.drain()
        assert sorted(done) == jobs


async def test_payloads_may_reach_the_advertised_maximum(server):
    async with connections(server, 2) as (publisher, listener):
        subscription = await subscribe(listener, "a")
        payload = bytes(range(256)) * 4096
        assert publisher.max_payload == len(payload)
        with pytest.raises(MaxPayloadError):
            await publisher.publish("a", payload + b"x")
        await publisher.publish("a", payload)
        assert (await subscription.next_msg(TIMEOUT)).data == payload


async def test_the_library_learns_about_the_broker(server):
    async with connections(server, 1) as (client,):
        assert await client.rtt() > 0
        assert client.client_id > 0
        assert client.connected_server_version.major >= 2


async def test_a_subscription_outlives_a_restart_of_the_broker(server):
    reconnected = asyncio.Event()

    async def note_reconnect():
        reconnected.set()

    options = {"reconnected_cb": note_reconnect, "reconnect_time_wait": 0.05, "max_reconnect_attempts": -1}
    async with connections(server, 1, **options) as (listener,):
        subscription = await subscribe(listener, "a")
        await asyncio.to_thread(server.restart)
        await reconnected.wait()
        await flush(listener)
        async with connections(server, 1) as (publisher,):
            await publisher.publish("a", b"again")
            assert (await subscription.next_msg(TIMEOUT)).data == b"again"


async def test_no_echo_hides_only_a_clients_own_messages(server):
    async with connections(server, 1, no_echo=True) as (quiet,), connections(server, 1) as (other,):
        own, others = await subscribe(quiet, "room"), await subscribe(other, "room")
        await quiet.publish("room", b"mine")
        await flush(quiet)
        await other.publish("room", b"theirs")
        await flush(other, quiet)
        assert await waiting(own) == [b"theirs"]
        assert await waiting(others) == [b"mine", b"theirs"]
