"""Kills under load from several publishers, consumers and operators lose nothing and revive nothing.

After each kill, every publish that had no answer is sent again with its id. That tells the test every sequence, so it
knows just what each stream must hold, but for the removals that had no answer. CORELAY_KILL_ROUNDS sets the rounds, and
CORELAY_KILL_SEED the workload.
"""

import itertools
import json
import os
import random
import re
import signal
import subprocess
import time
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from jetstream_helpers import MS, SECOND, Consumer, Stream, error, meta, ok, payload, pick, stream

ROUNDS = int(os.environ.get("CORELAY_KILL_ROUNDS", "5"))
SEED = int(os.environ.get("CORELAY_KILL_SEED", "1"))
IN_FLIGHT = 24
# What a stream with consumers may hold before it gets no more.
BACKLOG_MAX = 400
NOISE = random.Random(0).randbytes(1 << 17)
CONFIGS = {
    "LOG": {},
    "WORK": {"retention": "workqueue"},
    "CAPPED": {"max_msgs": 100},
    "LATEST": {"max_msgs_per_subject": 2},
}


def body(number):
    size = 60_000 if number % 97 == 0 else number * 7919 % 3000
    return b"%d " % number + NOISE[number % 1000 :][:size]


class Ledger:
    """What clients were told of one stream. A message is known by a number, which gives its id, subject and body."""

    def __init__(self, name):
        self.name, self.config = name, CONFIGS[name]
        self.unanswered, self.numbers = set(), {}
        # As of the last verification.
        self.last_seq, self.held = 0, set()
        # Each takes a sequence, and says whether that was to be removed.
        self.removals_asked, self.removals_confirmed = [], []
        self.delivered, self.acks_sent, self.acks_confirmed, self.settled_earlier = [], set(), set(), set()

    def subject(self, number):
        # The rare subject keeps old segments alive, so that they are compacted.
        return f"{self.name.lower()}.{'rare' if number % 499 == 0 else number % 11}"

    def send(self, client, number, inbox):
        client.pub(self.subject(number), body(number), f"{inbox}.{self.name}.{number}", {"Nats-Msg-Id": str(number)})

    def note_ack(self, number, ack):
        assert self.numbers.setdefault(ok(ack)["seq"], number) == number, f"{self.name}: a sequence was issued twice"
        self.unanswered.remove(number)

    def within_limits(self, seqs):
        by_subject = defaultdict(list)
        for seq in sorted(seqs)[-self.config.get("max_msgs", 0) :]:
            by_subject[self.subject(self.numbers[seq])].append(seq)
        return {seq for kept in by_subject.values() for seq in kept[-self.config.get("max_msgs_per_subject", 0) :]}

    def resend(self, client, rng):
        earlier = [rng.randint(1, self.last_seq) for _ in range(5)] if self.last_seq else []
        for seq in earlier + sorted(self.numbers)[-5:]:
            ack = Stream(client).publish_id(self.subject(0), str(self.numbers[seq]))
            assert pick(ack, "seq", "duplicate") == (seq, True), f"{self.name}: an id was forgotten"
        for number in sorted(self.unanswered):
            self.send(client, number, "again")
        for _ in range(len(self.unanswered)):
            ack = client.next()
            self.note_ack(int(ack.subject.rpartition(".")[2]), ack.json())

    def read(self, client, seqs):
        """Those of `seqs` that are there, each checked against what was published."""
        for seq in seqs:
            client.pub(f"$JS.API.STREAM.MSG.GET.{self.name}", json.dumps({"seq": seq}), "again.get")
        found = set()
        for reply in [client.next().json() for _ in seqs]:
            if "message" not in reply:
                assert error(reply) == (404, 10037)
                continue
            message = reply["message"]
            number = self.numbers[message["seq"]]
            assert (message["subject"], payload(message)) == (self.subject(number), body(number))
            found.add(message["seq"])
        return found

    def verify(self, client):
        count, _, last_seq = Stream(client, self.name).span()
        assert last_seq == len(self.numbers) == max(self.numbers, default=0), f"{self.name}: sequences do not add up"
        assert [seq for seq, number in self.delivered if self.numbers[seq] != number] == []
        allowed = self.within_limits(self.held.union(range(self.last_seq + 1, last_seq + 1)))
        allowed = {seq for seq in allowed if not any(removes(seq) for removes in self.removals_confirmed)}
        owed = {seq for seq in allowed if not any(removes(seq) for removes in self.removals_asked)}
        if self.name == "WORK":
            allowed, owed = allowed - self.acks_confirmed, owed - self.acks_sent
        found = self.read(client, allowed)
        assert owed <= found, f"{self.name}: acknowledged messages are lost"
        assert count == len(found), f"{self.name}: removed messages are back"
        if self.name in ("LOG", "WORK"):
            _, floor = Consumer(client, self.name).position("ack_floor")
            assert {seq for seq in found if seq <= floor} <= self.acks_sent, f"{self.name}: a consumer skipped some"
        self.last_seq, self.held = last_seq, found
        self.settled_earlier |= self.acks_confirmed
        self.removals_asked, self.removals_confirmed, self.delivered = [], [], []


def publish(client, rng, ledgers, numbers):
    client.sub(f"{(inbox := f'acks{rng.getrandbits(32)}')}.>")
    work = ledgers["WORK"]
    for sent in itertools.count(1):
        ledger, number = rng.choice(list(ledgers.values())), next(numbers)
        if ledger is work and len(work.numbers) - len(work.acks_sent) > BACKLOG_MAX:
            ledger = ledgers["CAPPED"]
        ledger.unanswered.add(number)
        ledger.send(client, number, inbox)
        if sent >= IN_FLIGHT:
            ack = client.next()
            _, name, number = ack.subject.split(".")
            ledgers[name].note_ack(int(number), ack.json())


def consume(client, rng, ledger):
    client.sub(f"{(inbox := f'worker{rng.getrandbits(32)}')}.>")
    while True:
        request = json.dumps({"batch": 16, "expires": 20 * MS})
        client.pub(Consumer(client, ledger.name).next_subject, request, f"{inbox}.pull")
        owed = 16
        while owed:
            msg = client.next()
            if msg.reply:
                seq, owed = meta(msg).stream_seq, owed - 1
                assert seq not in ledger.settled_earlier, f"{ledger.name}: a confirmed ack of {seq} was forgotten"
                number = int(msg.data.split(b" ", 1)[0])
                assert msg.data == body(number)
                ledger.delivered.append((seq, number))
                if rng.random() < 0.95:
                    ledger.acks_sent.add(seq)
                    client.pub(msg.reply, "+ACK", f"{inbox}.{seq}")
            elif msg.subject.endswith(".pull"):
                owed = 0
            else:
                assert msg.status is None
                ledger.acks_confirmed.add(int(msg.subject.rpartition(".")[2]))


def operate(client, rng, ledger, counts):
    """Deletes, erases and purges. The rare subject is left for long, so that old segments stay."""
    client.sub(inbox := f"operator{rng.getrandbits(32)}")
    while True:
        last = len(ledger.numbers)
        seq, subject = max(2, last - rng.randrange(BACKLOG_MAX // 2)), ledger.subject(rng.randrange(1, 12))

        def is_purged(it, before=seq, subject=subject):
            return it < before and ledger.subject(ledger.numbers[it]) == subject

        verb, request, removes = rng.choices(
            [
                ("MSG.DELETE", {"seq": seq, "no_erase": rng.random() < 0.7}, seq.__eq__),
                ("PURGE", {"seq": seq, "filter": subject}, is_purged),
                ("PURGE", {"seq": seq}, seq.__gt__),
            ],
            [50, 50, 1],
        )[0]
        if last < seq:
            client.flush()
            continue
        ledger.removals_asked.append(removes)
        client.pub(f"$JS.API.STREAM.{verb}.{ledger.name}", json.dumps(request), inbox)
        if "error" in (reply := client.next().json()):
            assert verb == "MSG.DELETE" and re.search("no message|not found", reply["error"]["description"]), reply
        else:
            ledger.removals_confirmed.append(removes)
            counts[verb] += 1


def until_killed(role, client, *arguments):
    with suppress(EOFError, ConnectionError):
        role(client, *arguments)
    client.close()


def test_kills_lose_nothing_and_revive_nothing(js):
    rng, numbers, counts = random.Random(SEED), itertools.count(1), Counter()
    ledgers = {name: Ledger(name) for name in CONFIGS}
    log, work = ledgers["LOG"], ledgers["WORK"]
    for name, config in CONFIGS.items():
        s = stream(js, name, duplicate_window=24 * 3600 * SECOND, **config)
        if name in ("LOG", "WORK"):
            s.consumer(ack_wait=200 * MS)
    roles = [(publish, ledgers, numbers)] * 3 + [(consume, log), (consume, work), (consume, work)]
    roles += [(operate, log, counts)] * 3

    for _ in range(ROUNDS):
        with ThreadPoolExecutor(len(roles)) as pool:
            try:
                before, deadline = len(work.acks_confirmed), time.monotonic() + 10
                running = [
                    pool.submit(until_killed, role, js.client(), random.Random(rng.random()), *arguments)
                    for role, *arguments in roles
                ]
                while len(work.acks_confirmed) == before and time.monotonic() < deadline:
                    time.sleep(0.005)
                time.sleep(rng.uniform(0, 0.25))
            finally:
                status = js.stop(signal.SIGKILL)
        assert status == -signal.SIGKILL, js.log
        for role in running:
            role.result()
        assert len(work.acks_confirmed) > before
        checked = subprocess.run([os.environ["SERVER_BIN"], "store", "check", js.folder / "store"], capture_output=True)
        assert checked.returncode == 0, checked
        js.start()
        if rng.random() < 0.25:
            # A broker that has just started is recovering, and then compacting and writing checkpoints.
            time.sleep(rng.uniform(0, 0.02))
            js.restart(signal.SIGKILL)
        client = js.client()
        client.sub("again.>")
        for ledger in ledgers.values():
            ledger.resend(client, rng)
            ledger.verify(client)
        client.close()

    assert "[ERR]" not in js.log and "damage" not in js.log.replace(str(js.folder), "")
    published = sum(len(ledger.numbers) for ledger in ledgers.values())
    acks = len(log.acks_confirmed) + len(work.acks_confirmed)
    print(f"seed {SEED}: {ROUNDS} rounds, {published} messages, {acks} confirmed acks, removals {dict(counts)}")
