"""A filesystem that is really full: a small tmpfs, filled by the broker or by another program."""

import errno
import os
import random
import signal
import subprocess
from pathlib import Path

import pytest

from jetstream_helpers import SECOND, error, meta, ok, payload, restart, stream
from wire import eventually

MIB = 1 << 20
DISK_BYTES = 4 * MIB
NOISE = random.Random(0).randbytes(10_000)


@pytest.fixture
def disk(tmp_path):
    """The tmpfs. It is mounted in the namespace of a process that waits, and goes with it."""
    (point := tmp_path / "disk").mkdir()
    script = f'mount -t tmpfs -o size={DISK_BYTES} tmpfs "$0" && echo mounted && read -r _'
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["unshare", "-rm", "sh", "-c", script, point], text=True, **pipes) as holder:
        if (answer := holder.stdout.readline().strip()) != "mounted":
            pytest.skip(f"mounting a tmpfs in a private namespace is not permitted here: {answer}")
        yield Path(f"/proc/{holder.pid}/root{point}")


@pytest.fixture
def broker(start, disk):
    """Its own limit is beyond the disk's, so that the filesystem is what refuses."""
    return start(config=f'jetstream {{ store_dir: "{disk}/store", max_file_store: 1GB }}')


def free_bytes(disk):
    stats = os.statvfs(disk)
    return stats.f_bavail * stats.f_frsize


def take_the_rest(disk):
    with open(disk / "other", "ab", buffering=0) as file, pytest.raises(OSError) as raised:
        while True:
            file.write(bytes(4096))
    assert raised.value.errno == errno.ENOSPC


class Writer:
    """Publishes to a stream, and remembers what was acknowledged."""

    def __init__(self, handle):
        self.handle, self.held, self.count = handle, {}, 0

    def publish(self):
        self.count += 1
        body = b"%d " % self.count + NOISE
        ack = self.handle.publish_id(f"{self.handle.name.lower()}.a", str(self.count), body)
        if "error" in ack:
            assert error(ack) == (503, 10077) and "No space left" in ack["error"]["description"]
            return False
        assert ack["seq"] not in self.held and "duplicate" not in ack
        self.held[ack["seq"]] = body
        return True

    def write(self, size):
        for _ in range(size // len(NOISE)):
            eventually(self.publish, 10)

    def fill(self):
        assert not all(self.publish() for _ in range(DISK_BYTES // len(NOISE))), "no publish was refused"

    def verify(self):
        assert {stored["seq"]: payload(stored) for stored in self.handle.messages()} == self.held


@pytest.fixture(params=["by the broker", "by another program"])
def fill(request, disk):
    """`fill(writer)` stores half of what fits, and leaves the disk so full that a publish is refused."""

    def fill(writer):
        writer.write(2 * MIB)
        if request.param == "by another program":
            take_the_rest(disk)
        writer.fill()
        if request.param == "by another program":
            take_the_rest(disk)

    return fill


def survives_a_kill(broker, disk, *writers):
    assert "[ERR]" not in broker.log
    broker.stop(signal.SIGKILL)
    checked = subprocess.run([os.environ["SERVER_BIN"], "store", "check", disk / "store"], capture_output=True)
    assert checked.returncode == 0, checked
    broker.start()
    for writer in writers:
        writer.handle.client = broker.client()
        writer.verify()


def acknowledge(writer, consumer):
    while writer.held:
        for msg in consumer.take(min(100, len(writer.held))):
            consumer.ack(msg)
            assert writer.held.pop(meta(msg).stream_seq) == msg.data


def delete_most(writer, consumer):
    """Every segment keeps some messages, so only compaction gives space back."""
    for seq in [seq for seq in writer.held if seq % 10]:
        ok(writer.handle.api("MSG.DELETE", {"seq": seq, "no_erase": seq % 50 != 1}))
        del writer.held[seq]


def purge(writer, consumer):
    assert ok(writer.handle.purge())["purged"] == len(writer.held)
    writer.held.clear()


def purge_all_but_some(writer, consumer):
    ok(writer.handle.purge(keep=10))
    writer.held = dict(list(writer.held.items())[-10:])


@pytest.mark.parametrize("is_restarted", [False, True], ids=["running", "restarted"])
@pytest.mark.parametrize("remove", [acknowledge, delete_most, purge, purge_all_but_some])
def test_removing_messages_works_and_lets_publishing_go_on(broker, disk, fill, remove, is_restarted):
    writer = Writer(stream(broker, retention="workqueue"))
    consumer = writer.handle.consumer(ack_wait=600 * SECOND)
    fill(writer)
    if is_restarted:
        survives_a_kill(broker, disk, writer)
        consumer.client = writer.handle.client
        writer.fill()
    remove(writer, consumer)
    eventually(lambda: free_bytes(disk) > MIB, 15)
    writer.write(MIB // 2)
    survives_a_kill(broker, disk, writer)


def test_acks_go_on_although_their_records_outgrow_the_reserve(broker, disk):
    s = stream(broker, retention="workqueue")
    consumer, client = s.consumer(ack_wait=600 * SECOND), s.client
    client.sub("reply")

    def publish_many():
        for _ in range(500):
            client.pub("s.a", bytes(20), "reply")
        return sum("error" not in client.next().json() for _ in range(500))

    count = sum(publish_many() for _ in range(60))
    take_the_rest(disk)
    count += sum(iter(publish_many, 0))
    take_the_rest(disk)
    for _ in range(40):
        for msg in consumer.take(100):
            client.pub(msg.reply, "+ACK", "reply")
            assert client.next().status is None
    assert ok(s.purge())["purged"] == count - 4000
    eventually(lambda: "error" not in s.publish("s.a"), 15)


def test_deleting_one_stream_makes_room_for_another(broker, disk, fill):
    large, small = Writer(stream(broker, "LARGE")), Writer(stream(broker, "SMALL"))
    fill(large)
    small.fill()
    ok(large.handle.api("DELETE"))
    eventually(lambda: free_bytes(disk) > 3 * MIB // 2)
    small.write(MIB)
    survives_a_kill(broker, disk, small)
    assert small.handle.client.api("STREAM.NAMES")["streams"] == ["SMALL"]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["clean", "killed"])
def test_publishing_goes_on_when_the_other_program_gives_its_space_back(broker, disk, how):
    writer = Writer(stream(broker))
    writer.write(MIB // 2)
    take_the_rest(disk)
    writer.fill()
    refused, last_seq = writer.count, max(writer.held)
    assert error(writer.handle.client.api("STREAM.CREATE.T", {"name": "T"}))
    take_the_rest(disk)
    restart(broker, how, writer.handle)
    writer.verify()
    assert writer.handle.client.api("STREAM.NAMES")["streams"] == ["S"]
    (disk / "other").unlink()
    # A refused publish used up neither a sequence nor its id.
    writer.count = refused - 1
    assert writer.publish() and max(writer.held) == last_seq + 1
    writer.write(3 * MIB // 2)
    survives_a_kill(broker, disk, writer)
