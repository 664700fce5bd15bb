"""A cluster of three servers, through nats-py."""

import asyncio

import nats
from nats.errors import NoRespondersError


async def answering(node, subject, **options):
    """A client that answers each request on `subject` with that subject."""
    client = await nats.connect(f"nats://{node.address}", connect_timeout=20, **options)

    async def answer(request):
        await request.respond(subject.encode())

    await client.subscribe(subject, cb=answer)
    return client


async def first_answer(client, subject):
    while True:
        try:
            return (await client.request(subject, timeout=1)).data.decode()
        except (NoRespondersError, asyncio.TimeoutError):
            await asyncio.sleep(0.02)


async def test_a_client_finds_the_other_servers_and_carries_on_when_its_own_is_killed(net):
    north, *others = net.cluster("north east south")
    moved = asyncio.Event()

    async def note_move():
        moved.set()

    roamer = await answering(north, "roamer", reconnected_cb=note_move, reconnect_time_wait=0.02)
    clients = {node.name: await answering(node, node.name) for node in others}
    assert {url.port for url in roamer.discovered_servers} == {node.port for node in others}

    north.kill()
    await moved.wait()
    assert roamer.connected_url.port in {node.port for node in others}
    for name, client in clients.items():
        assert await first_answer(roamer, name) == name
        assert await first_answer(client, "roamer") == "roamer"
    for client in [roamer, *clients.values()]:
        await client.close()
