"""Faults seen in the field: a restart changes what the store had promised."""

import random
import signal

from jetstream_helpers import SECOND, ok, payload, restart, seqs, stream
from wire import eventually


def test_the_id_of_a_purged_message_is_still_a_duplicate_after_a_restart(js):
    """nats-server 2.15.1 fails this: a restart must not cut the duplicate window short."""
    s = stream(js, duplicate_window=3600 * SECOND)
    ok(s.publish_id("s.a", "order-1"))
    ok(s.purge())
    duplicate = {"stream": "S", "seq": 1, "duplicate": True}
    assert s.publish_id("s.a", "order-1") == duplicate
    restart(js, signal.SIGINT, s)
    assert s.publish_id("s.a", "order-1") == duplicate


def test_a_drained_work_queue_keeps_its_numbering_through_repeated_kills(js):
    """Guards against an empty stream starting again from 1, behind its consumer."""
    s = stream(js, retention="workqueue")
    worker = s.consumer()
    for last in (5, 10, 15):
        s.fill(*["s.job"] * 5)
        jobs = worker.take(5)
        assert seqs(jobs) == list(range(last - 4, last + 1))
        worker.ack(*jobs)
        eventually(lambda: s.state("messages") == 0)
        for _ in range(2):
            restart(js, signal.SIGKILL, s, worker)
            assert s.span() == (0, last + 1, last)


def test_one_flipped_bit_on_disk_costs_at_most_the_message_it_is_in(js):
    """nats-server 2.15.1 fails this: a damaged record must not be served, nor take intact ones with it."""
    s = stream(js)
    # Random bodies do not compress, so one can be found on disk whatever the file format.
    sent = {seq: random.Random(seq).randbytes(200) for seq in range(1, 21)}
    for body in sent.values():
        ok(s.publish("s.a", body))
    js.stop(signal.SIGKILL)
    needle = sent[8][80:120]
    holders = [path for path in (js.folder / "store").rglob("*") if path.is_file() and needle in path.read_bytes()]
    assert holders, "the acknowledged message is in no file"
    for path in holders:
        path.write_bytes(path.read_bytes().replace(needle, bytes([needle[0] ^ 1]) + needle[1:]))
    js.start()
    s.client = js.client()
    replies = {seq: s.api("MSG.GET", {"seq": seq}) for seq in sent}
    served = {seq: payload(reply["message"]) for seq, reply in replies.items() if "message" in reply}
    assert [seq for seq in served if served[seq] != sent[seq]] == []
    assert sent.keys() - served.keys() <= {8}
    assert ok(s.publish("s.a"))["seq"] == 21
    assert seqs(s.consumer().available()) == [*served, 21]
