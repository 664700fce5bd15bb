"""The limits on the bytes of an account and of the server: what a publish counts for, and the server's defaults."""

import os
import signal
import subprocess
from collections.abc import Callable
from pathlib import Path

import pytest

from fault_helpers import MIB, broker, small_disk
from jetstream_helpers import Json, Stream, both_storages, error, ok, restore, snapshot, stream
from wire import Server, eventually, free_port

LIMIT = 10_000
BODY = "x" * 1000
LIMITS = f"jetstream {{ max_file: {LIMIT}, max_mem: {LIMIT} }}"
OF_ACCOUNT = f"accounts {{ A {{ users: [{{user: a, password: pw}}], {LIMITS} }} }}\nno_auth_user: a"


@pytest.fixture(params=["account", "server"])
def limited(request: pytest.FixtureRequest, start: Callable[..., Server]) -> Server:
    return start(config=OF_ACCOUNT if request.param == "account" else LIMITS, jetstream=True)


def use_up_the_rest(server: Server, storage: str) -> None:
    """Fill the limit with a second stream, until not even an empty message fits."""
    other = stream(server, "OTHER", storage=storage)
    for body in [BODY, "x" * 100, ""]:
        refusals = (ack for _ in range(30) if "error" in (ack := other.publish("other.a", body)))
        assert error(next(refusals)) in [(400, 10002), (503, 10023)]


@both_storages
def test_a_stream_as_large_as_the_limit_takes_messages_of_any_size_that_fits_it(limited, storage):
    s = stream(limited, storage=storage, max_bytes=LIMIT)
    for size in [3000, 10, 7000, 500, 9900, 1, 4000] * 3:
        ok(s.publish("s.a", "x" * size))
        assert s.state("bytes") <= LIMIT


def test_a_message_beyond_the_accounts_limit_is_refused_and_removes_nothing(start):
    s = stream(start(config=OF_ACCOUNT, jetstream=True), max_bytes=LIMIT)
    s.fill("s.a")
    assert error(s.publish("s.a", "x" * LIMIT)) == (400, 10002)
    assert s.stored() == [1]


@both_storages
@pytest.mark.parametrize(
    "settings",
    [{"max_bytes": 3500}, {"max_msgs": 3}, {"max_msgs_per_subject": 3}, {"max_msgs_per_subject": 3, "discard": "new"}],
    ids=lambda settings: "-".join(settings),
)
def test_at_the_limit_a_stream_replaces_its_oldest_and_does_not_grow(limited, storage, settings):
    s = stream(limited, storage=storage, **settings)
    for _ in range(3):
        ok(s.publish("s.a", BODY))
    use_up_the_rest(limited, storage)
    for _ in range(4):
        ok(s.publish("s.a", BODY))
    assert error(s.publish("s.a", BODY + "x" * 300)) in [(400, 10002), (503, 10023)]
    assert s.stored() == [5, 6, 7]


@pytest.mark.parametrize(("rollup", "left"), [("sub", [1, 5]), ("all", [5])])
def test_at_the_limit_a_rollup_may_be_as_large_as_all_that_it_replaces(limited, rollup, left):
    s = stream(limited, allow_rollup_hdrs=True)
    for subject in ["s.b", "s.a", "s.a", "s.a"]:
        ok(s.publish(subject, BODY))
    use_up_the_rest(limited, "file")
    assert error(s.publish("s.a", BODY * 5, {"Nats-Rollup": rollup}))
    ok(s.publish("s.a", BODY * 3, {"Nats-Rollup": rollup}))
    assert s.stored() == left


def test_at_the_limit_an_atomic_batch_may_overwrite_several_keys(limited):
    s = stream(limited, allow_atomic=True, max_msgs_per_subject=1)
    for key in "abc":
        ok(s.publish(f"s.{key}", BODY))
    use_up_the_rest(limited, "file")
    for seq, key in enumerate("ab", 1):
        s.client.pub(f"s.{key}", BODY[:900], headers={"Nats-Batch-Id": "b", "Nats-Batch-Sequence": str(seq)})
    ok(s.publish("s.c", BODY[:900], {"Nats-Batch-Id": "b", "Nats-Batch-Sequence": "3", "Nats-Batch-Commit": "1"}))
    assert s.stored() == [4, 5, 6]


def monitored(server: Server) -> Server:
    server.http_port = free_port()
    server.args += ["-m", str(server.http_port)]
    return server


def limits(server: Server) -> Json:
    config: Json = server.monitor("/jsz")["config"]
    return config


def test_the_default_file_limit_follows_other_programs_and_not_the_brokers_own_files(tmp_path):
    def settles_at(room: int) -> None:
        eventually(lambda: abs(limits(server)["max_storage"] - room * 3 // 4) < MIB // 2)

    with small_disk(tmp_path, 32 * MIB) as disk, monitored(broker(tmp_path, store=disk / "store")) as server:
        s = stream(server)
        for _ in range(20):
            ok(s.publish("s.a", os.urandom(200_000)))
        (disk / "other").write_bytes(bytes(8 * MIB))
        settles_at(24 * MIB)
        server.restart(signal.SIGKILL)
        settles_at(24 * MIB)
        assert error(Stream(server.client(), "T").create(max_bytes=20 * MIB)) == (500, 10047)
        (disk / "other").unlink()
        settles_at(32 * MIB)
        ok(Stream(server.client(), "T").create(max_bytes=20 * MIB))


def in_cgroup(tmp_path: Path, limit_bytes: int, *flags: str, limit_file: str = "system.slice/memory.max") -> Server:
    """A broker in a private namespace, where made-up files stand for the kernel's."""
    (tmp_path / "tree" / limit_file).parent.mkdir(parents=True)
    (tmp_path / "tree" / limit_file).write_text(f"{limit_bytes}\n")
    (tmp_path / "own").write_text("4:memory:/system.slice/a.service\n0::/system.slice/a.service\n")
    script = 'mount --bind "$0/tree" /sys/fs/cgroup && mount --bind "$0/own" /proc/$$/cgroup && exec "$@"'
    wrapper = ["unshare", "-rm", "sh", "-c", script, str(tmp_path)]
    if subprocess.run([*wrapper, "true"], capture_output=True).returncode:
        pytest.skip("mounting in a private namespace is not permitted here")
    return broker(tmp_path, *flags, wrapper=wrapper)


@pytest.mark.parametrize("limit_file", ["system.slice/memory.max", "memory/system.slice/memory.limit_in_bytes"])
def test_the_default_memory_limit_follows_an_ancestor_of_the_brokers_cgroup(tmp_path, limit_file):
    with monitored(in_cgroup(tmp_path, 400 * MIB, limit_file=limit_file)) as server:
        assert limits(server)["max_memory"] == 300 * MIB


def publish_small(s: Stream, thousands: int) -> Json:
    """Each counts for 20 bytes. Returns the last one's ack."""
    for _ in range(thousands):
        s.client.send(f"PUB {s.name.lower()}.a 1\r\nx\r\n" * 999)
        ack = s.publish(f"{s.name.lower()}.a")
    return ack


def test_the_default_memory_limit_counts_what_small_messages_really_take(tmp_path):
    with in_cgroup(tmp_path, 2 * MIB) as server:
        s, rolling = stream(server, storage="memory"), stream(server, "R", storage="memory", max_msgs=2)
        rolling.fill("r.a", "r.a")
        assert error(publish_small(s, 21)) == (503, 10023)
        messages, counted = s.state("messages", "bytes")
        # A record and its entry in the index take 80 bytes.
        assert counted == 20 * messages and 1.25 * MIB < 80 * messages < 1.5 * MIB
        rolling.fill("r.a", "r.a")
        ok(stream(server, "F").publish("f.a"))
        taken = snapshot(s)
        ok(s.api("DELETE"))
        ok(publish_small(other := stream(server, "T", storage="memory"), 10))
        assert error(restore(s, *taken)) == (500, 10028)
        ok(other.purge())
        ok(publish_small(other, 15))


def test_a_memory_limit_in_the_config_counts_the_messages_bytes_alone(tmp_path):
    (tmp_path / "server.conf").write_text("jetstream { max_memory_store: 500000 }")
    with in_cgroup(tmp_path, 2 * MIB, "-c", "server.conf") as server:
        s = stream(server, storage="memory")
        assert error(publish_small(s, 26)) == (503, 10023)
        assert s.state("messages") == 25_001


@both_storages
def test_at_the_limit_a_rollup_on_a_wildcard_counts_what_it_removes(limited, storage):
    s = stream(limited, storage=storage, allow_rollup_hdrs=True)
    for subject in ["s.a.1", "s.a.2", "s.b.1"]:
        ok(s.publish(subject, BODY))
    use_up_the_rest(limited, storage)
    lenient = Stream(limited.client(pedantic=False))
    assert "error" in lenient.publish("s.b.*", BODY * 2, {"Nats-Rollup": "sub"})
    ok(lenient.publish("s.a.*", BODY + BODY[:900], {"Nats-Rollup": "sub"}))
    assert s.stored() == [3, 4]
