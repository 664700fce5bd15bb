"""What corelay promises of snapshots and restores beyond nats-server."""

import random
import signal

from jetstream_helpers import Stream, both_storages, error, ok, payload, restart, restore, seqs, snapshot, stream
from wire import eventually


def folders(server):
    return [path.name for path in (server.folder / "store/jetstream/streams").iterdir()]


def gather(client, sid):
    chunks = []
    while (msg := client.next(sid)).data:
        chunks.append(msg.data)
        if msg.reply:
            client.pub(msg.reply)
    return chunks, msg.status


@both_storages
def test_a_snapshot_is_the_stream_at_its_request_with_the_ids_of_removed_messages(js, storage):
    s = stream(js, storage=storage, max_msgs_per_subject=1)
    for number in range(12):
        ok(s.publish(f"s.{number}", random.Random(number).randbytes(100_000), {"Nats-Msg-Id": str(number)}))
    ok(s.remove(12))
    before = s.messages()
    taken = ok(s.api("SNAPSHOT", {"deliver_subject": "late"}))
    s.fill(*[f"s.{number}" for number in range(6)])
    ok(s.purge())
    chunks, status = gather(s.client, s.client.sub("late"))
    assert status[0] == 204
    ok(s.api("DELETE"))
    ok(restore(s, taken, chunks))
    if storage == "file":
        restart(js, signal.SIGKILL, s)
    assert s.messages() == before
    assert [s.publish_id("s.new", id)["seq"] for id in ("0", "11")] == [1, 12]
    assert s.publish("s.new", "", {"Nats-Expected-Last-Msg-Id": "11"})["seq"] == 13


def test_a_stream_under_restore_holds_its_name_unseen_and_a_crash_leaves_nothing(js):
    s = stream(js)
    for number in range(4):
        ok(s.publish("s.a", random.Random(number).randbytes(100_000)))
    s.consumer()
    taken, chunks = snapshot(s)
    ok(s.api("DELETE"))
    target = ok(s.api("RESTORE", {"config": taken["config"]}))["deliver_subject"]
    for chunk in chunks:
        s.client.request(target, chunk)
    assert error(s.api("INFO")) == error(s.api("DELETE")) == error(s.try_consumer()) == (404, 10059)
    assert not ok(s.client.api("STREAM.NAMES"))["streams"] and s.client.request("s.a").status[0] == 503
    assert error(s.create()) == (400, 10058) and error(s.api("RESTORE", {"config": taken["config"]})) == (400, 10130)
    assert error(Stream(s.client, "T").create(subjects=["s.a"])) == (400, 10065)
    restart(js, signal.SIGKILL, s)
    assert error(s.api("INFO")) == (404, 10059) and folders(js) == []

    chunks[1] = chunks[1][:500] + b"?" + chunks[1][501:]
    assert "damaged" in restore(s, taken, chunks)["error"]["description"]
    assert folders(js) == [] and ok(s.client.api("INFO"))["storage"] == 0
    s.client.pub(ok(s.api("RESTORE", {"config": taken["config"]}))["deliver_subject"], "a chunk with no reply")
    eventually(lambda: "error" not in s.create())


def test_a_source_keeps_its_position_and_a_consumer_what_it_holds_back(js):
    origin, gathered = stream(js), stream(js, "G", sources=[{"name": "S"}])
    ordered = origin.consumer(metadata={"corelay.max_ack_pending_per_subject": "1"})
    origin.fill("s.a", "s.a", "s.b")
    first, third = ordered.take(2)
    ordered.ack(third)
    eventually(lambda: gathered.stored() == [1, 2, 3])
    ok(gathered.purge())
    backups = [(handle, *snapshot(handle)) for handle in (gathered, origin)]
    ok(gathered.api("DELETE")), ok(origin.api("DELETE"))
    for backup in reversed(backups):
        ok(restore(*backup))
    origin.fill("s.c")
    eventually(gathered.stored)
    assert [(message["seq"], message["subject"]) for message in gathered.messages()] == [(4, "s.c")]
    assert seqs([ordered.one()]) == [4]
    ordered.ack(first)
    assert seqs([ordered.one()]) == [2]


def test_a_restore_respects_the_limits_of_its_account(start):
    limits = "max_file: 100000, max_streams: 2, max_consumers: 1"
    accounts = f"A: {{jetstream: {{{limits}}}, users: [{{user: a, password: p}}]}}"
    accounts += ", B: {jetstream: enabled, users: [{user: b, password: p}]}"
    server = start(config=f"accounts {{{accounts}}}", jetstream=True)
    limited, free = (Stream(server.client(**{"user": user, "pass": "p"})) for user in "ab")
    ok(free.create(subjects=["s"]))
    ok(free.publish("s", bytes(60_000)))
    free.consumer("C"), free.consumer("D")
    assert "maximum consumers" in restore(limited, *snapshot(free))["error"]["description"]
    taken, chunks = snapshot(free, no_consumers=True)
    ok(restore(limited, taken, chunks))
    taken["config"] |= {"name": "T", "subjects": ["t"]}
    second = Stream(limited.client, "T")
    assert error(restore(second, taken, chunks)) == (500, 10047)
    limited.sibling("U")
    assert error(second.api("RESTORE", {"config": taken["config"]})) == (400, 10027)


def test_a_damaged_message_costs_itself_unless_a_check_is_asked_for_and_a_delete_ends_a_snapshot(js):
    s = stream(js)
    for body in (b"first", b"second" * 9, b"third" * 9, b"fourth"):
        ok(s.publish("s.a", body))
    taken = ok(s.api("SNAPSHOT", {"deliver_subject": "late"}))
    (log,) = (js.folder / "store/jetstream/streams").glob("*/*1.log")

    def damage(text):
        with open(log, "r+b") as file:
            file.seek(file.read().index(text))
            file.write(b"?")

    eventually(lambda: b"fourth" in log.read_bytes())
    damage(b"second")
    chunks, _ = gather(s.client, s.client.sub("late"))
    copy = Stream(s.client, "T")
    ok(restore(copy, {"config": {"name": "T"}, "state": taken["state"]}, chunks))
    assert [payload(message)[:5] for message in copy.messages()] == [b"first", b"third", b"fourt"]
    assert s.state("lost")["msgs"] == [2]

    assert js.stop() == 0
    js.start()
    s.client = js.client()
    damage(b"third")
    inbox, sid = s.client.inbox()
    ok(s.api("SNAPSHOT", {"deliver_subject": inbox, "jsck": True}))
    assert gather(s.client, sid) == ([], (500, "message 3 is damaged"))

    sid = s.client.sub("slow.*")
    ok(s.api("SNAPSHOT", {"deliver_subject": "slow.reader"}))
    ok(s.api("DELETE"))
    assert gather(s.client, sid) == ([], (500, "the stream was deleted"))
