"""The six promises of delivery, with clients that run at the same time on different shards."""

import itertools
import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from wire import eventually


def together(*jobs):
    """Runs each job on a thread of its own, and returns their results."""
    with ThreadPoolExecutor(len(jobs)) as pool:
        return [future.result() for future in [pool.submit(job) for job in jobs]]


def clients(server, count):
    return [server.client() for _ in range(count)]


def publish_numbers(client, subject, numbers):
    for base in range(0, len(numbers), 50):
        client.send("".join(f"PUB {subject} 6\r\n{n:06}\r\n" for n in numbers[base : base + 50]))
        client.flush()


@pytest.fixture
def busy(server):
    """A server whose shards carry other traffic throughout the test."""
    stop, talkers = threading.Event(), clients(server, 4)
    burst = (b"PUB noise 2000\r\n" + bytes(2000) + b"\r\n") * 16
    for client in talkers:
        client.sub("noise")

    def talk():
        while not stop.is_set():
            for client in talkers:
                client.send(burst)
            for client in talkers:
                client.take()

    with ThreadPoolExecutor(1) as pool:
        talking = pool.submit(talk)
        yield server
        stop.set()
        talking.result()


def test_each_publishers_order_holds_across_small_and_large_messages(server):
    publishers, subscribers, count = clients(server, 4), clients(server, 4), 400
    sizes = random.Random(1).choices([0, 16, 500, 4096, 20_000, 300_000], [20, 40, 20, 10, 8, 2], k=count)
    for client in subscribers:
        client.sub("*.*")

    def body(number):
        return bytes([number % 251]) * sizes[number]

    def publish(index):
        for number in range(count):
            publishers[index].pub(f"{index}.{number}", body(number))

    def listen(client):
        due = [0] * 4
        for _ in range(4 * count):
            msg = client.next()
            index, number = map(int, msg.subject.split("."))
            assert number == due[index] and msg.data == body(number)
            due[index] += 1

    together(*(partial(publish, index) for index in range(4)), *(partial(listen, c) for c in subscribers))


def test_pong_means_that_a_subscription_is_visible_everywhere(busy):
    def check(team, members):
        for subscriber, publisher in list(itertools.permutations(members, 2)) * 4:
            # The miss first, so that a cached "nobody is listening" would show.
            publisher.pub(f"team.{team}", "early")
            publisher.flush()
            subscriber.sub(f"team.{team}", sid="1")
            publisher.pub(f"team.{team}", "on time")
            assert subscriber.next().data == b"on time"
            subscriber.send("UNSUB 1\r\n")
            assert subscriber.take() == []

    together(*(partial(check, team, clients(busy, 4)) for team in range(3)))


def test_pong_means_that_earlier_publishes_are_ahead_of_later_ones(busy):
    publishers, subscribers = clients(busy, 5), clients(busy, 4)
    for client in subscribers:
        client.sub("log.*")

    def publish():
        for turn in range(100):
            # A long burst is still crossing when the short one after it could overtake.
            for _ in range(1 if turn % 2 else 20):
                publishers[turn % 5].pub(f"log.{turn}", bytes(0 if turn % 2 else 8192))
            publishers[turn % 5].flush()

    def listen(client):
        turns = [int(client.next().subject[4:]) for _ in range(50 * 21)]
        assert turns == sorted(turns)

    together(publish, *(partial(listen, client) for client in subscribers))


def test_an_inbox_subscribed_just_before_its_request_gets_the_reply(busy):
    responder, requesters, count = busy.client(), clients(busy, 5), 150
    responder.sub("echo")

    def respond():
        for _ in range(5 * count):
            request = responder.next()
            responder.pub(request.reply, request.data)

    def ask(index):
        for number in range(count):
            inbox = f"_INBOX.{index}.{number % 3}"
            requesters[index].send(f"SUB {inbox} {number}\r\nUNSUB {number} 1\r\nPUB echo {inbox} 3\r\n{number:03}\r\n")
            reply = requesters[index].next()
            assert (reply.sid, reply.data) == (str(number), b"%03d" % number)

    together(respond, *(partial(ask, index) for index in range(5)))


def test_auto_unsubscribe_counts_are_exact_under_concurrent_publishers(server):
    publishers, subscribers, maxima = clients(server, 5), clients(server, 4), [1, 7, 333, 1999]
    for client in subscribers:
        client.send("".join(f"SUB a {maximum}\r\nUNSUB {maximum} {maximum}\r\n" for maximum in maxima))
        client.flush()
    together(*(partial(publish_numbers, client, "a", range(500)) for client in publishers))
    for client in subscribers:
        sids = [int(msg.sid) for msg in client.take()]
        assert [sids.count(maximum) for maximum in maxima] == maxima


def test_queue_members_whose_maxima_add_up_to_the_work_get_all_of_it(server):
    publishers, workers = clients(server, 4), clients(server, 5)
    for client in workers:
        client.send("".join(f"SUB jobs q {sid}\r\nUNSUB {sid} 20\r\n" for sid in range(40)))
        client.flush()
    together(*(partial(publish_numbers, client, "jobs", range(i, 4000, 4)) for i, client in enumerate(publishers)))
    done = [int(client.next().data) for client in workers for _ in range(800)]
    assert sorted(done) == list(range(4000))
    assert not any(client.take() for client in workers)


def test_queue_workers_that_drain_under_load_lose_nothing(server):
    publishers, leavers, stayer = clients(server, 3), clients(server, 4), server.client()
    stayer.sub("jobs", "q")
    published, count = threading.Event(), 18_000

    def publish():
        try:
            together(*(partial(publish_numbers, c, "jobs", range(i, count, 3)) for i, c in enumerate(publishers)))
        finally:
            published.set()

    def come_and_go(client):
        done = []
        for sid in map(str, itertools.count()):
            client.sub("jobs", "q", sid)
            client.send(f"UNSUB {sid}\r\n")
            messages = client.take()
            assert all(msg.sid == sid for msg in messages), "a message came after the PONG that ended its drain"
            done += messages
            if published.is_set():
                return done

    _, *shares = together(publish, *(partial(come_and_go, client) for client in leavers))
    done = [int(msg.data) for share in shares for msg in share]
    assert done, "the workers that drained never got a job"
    done += [int(stayer.next().data) for _ in range(count - len(done))]
    assert sorted(done) == list(range(count))
    assert not any(client.take() for client in [stayer, *leavers])


def test_floods_in_every_direction_at_once_neither_deadlock_nor_drop(server):
    everyone, count, body = clients(server, 4), 128, bytes(65536)
    for client in everyone:
        client.sub("flood.*.*")

    def flood(index):
        # Nobody reads yet: 32 MiB wait for each client, which is within max_pending.
        for number in range(count):
            everyone[index].pub(f"flood.{index}.{number}", body)

    def listen(client):
        subjects = [client.next().subject for _ in range(4 * count)]
        for index in range(4):
            own = [subject for subject in subjects if subject.startswith(f"flood.{index}.")]
            assert own == [f"flood.{index}.{number}" for number in range(count)]

    together(*(partial(flood, index) for index in range(4)))
    together(*(partial(listen, client) for client in everyone))


def read_slowly(sock, size):
    """Reads up to `size` bytes at under 64 MiB/s. Returns how many came, and the longest gap between reads."""
    buffer, total, gap_max, last = bytearray(1 << 18), 0, 0.0, time.monotonic()
    while total < size and (count := sock.recv_into(buffer)):
        total += count
        time.sleep(count / (64 << 20))
        now = time.monotonic()
        gap_max, last = max(gap_max, now - last), now
    return total, gap_max


def test_a_slow_subscriber_that_keeps_reading_paces_its_publisher_and_is_not_cut_off(start):
    count, body = 1024, bytes(65536)
    size = count * len(b"MSG feed 1 65536\r\n" + body + b"\r\n")

    def publish(client):
        for _ in range(count):
            client.pub("feed", body)

    for _ in range(3):
        server = start(config="max_payload: 64KB\nmax_pending: 8MB")
        publisher, subscriber = server.client(), server.client(protocol=0)
        subscriber.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 18)
        subscriber.sub("feed", sid="1")
        _, (total, gap_max) = together(partial(publish, publisher), partial(read_slowly, subscriber.sock, size))
        if total >= size:
            return
        # A reader that the machine held up for long has stopped reading, as far as the broker can tell.
        assert gap_max > 0.04, f"cut off after {total} of {size} bytes:\n{server.log}"
    pytest.skip("the machine is too busy to keep a subscriber reading")


def test_a_subscriber_that_has_stopped_reading_is_cut_off_and_others_keep_their_order(start):
    server = start(config='max_payload: 64KB\nmax_pending: 4MB\nwrite_deadline: "60s"')
    stuck, pairs = server.client(), [clients(server, 2) for _ in range(3)]
    stuck.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    stuck.sub("feed.*")

    def relay(index, publisher, subscriber):
        subscriber.sub(f"feed.{index}")
        for number in range(128):
            publisher.pub(f"feed.{index}", bytes([number]) * 65536)
            assert subscriber.next().data == bytes([number]) * 65536

    together(*(partial(relay, index, *pair) for index, pair in enumerate(pairs)))
    eventually(lambda: "Slow Consumer" in server.log)
    assert stuck.closed()
