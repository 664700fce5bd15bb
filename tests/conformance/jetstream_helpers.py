"""JetStream vocabulary on top of the raw client in wire.py."""

from __future__ import annotations

import base64
import json
import signal
import time
from datetime import datetime, timedelta, timezone
from typing import Any, NamedTuple

import pytest

from wire import Client, Msg, Server, eventually

MS = 1_000_000
SECOND = 1000 * MS

Json = dict[str, Any]

both_storages = pytest.mark.parametrize("storage", ["file", "memory"])
both_signals = pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL], ids=["clean", "killed"])


class AckSubject(NamedTuple):
    """The tokens of the reply subject on a delivered message."""

    stream: str
    consumer: str
    deliveries: int
    stream_seq: int
    consumer_seq: int
    timestamp: int
    pending: int


def meta(msg: Msg) -> AckSubject:
    assert msg.reply and msg.reply.startswith("$JS.ACK."), f"not a delivery: {msg}"
    stream, consumer, *numbers = msg.reply.split(".")[2:]
    return AckSubject(stream, consumer, *map(int, numbers))


def seqs(messages: list[Msg]) -> list[int]:
    return [meta(msg).stream_seq for msg in messages]


def bodies(messages: list[Msg]) -> list[str]:
    return [msg.data.decode() for msg in messages]


def ok(response: Json) -> Json:
    assert "error" not in response, response["error"]
    return response


def error(response: Json) -> tuple[int, int]:
    """The `code` and `err_code` of a refusal."""
    assert "error" in response, f"expected a refusal, got {response}"
    assert response["error"]["description"]
    return response["error"]["code"], response["error"]["err_code"]


def pick(mapping: Json, *names: str) -> tuple[Any, ...]:
    return tuple(mapping.get(name) for name in names)


def from_now(seconds: float) -> str:
    return (datetime.now(timezone.utc) + timedelta(seconds=seconds)).strftime("%Y-%m-%dT%H:%M:%S.%fZ")


def nanos(rfc3339: str) -> int:
    """Unix nanoseconds of a UTC timestamp, without losing precision."""
    assert rfc3339.endswith("Z")
    whole, _, fraction = rfc3339[:-1].partition(".")
    seconds = datetime.strptime(whole, "%Y-%m-%dT%H:%M:%S").replace(tzinfo=timezone.utc).timestamp()
    return int(seconds) * SECOND + int(fraction.ljust(9, "0"))


def payload(stored: Json) -> bytes:
    """The body of a message that STREAM.MSG.GET returned."""
    return base64.b64decode(stored.get("data", ""))


def stored_headers(stored: Json) -> dict[str, str]:
    return Msg("", "", None, base64.b64decode(stored.get("hdrs", "")), b"").headers


class Stream:
    """A handle on a stream, over one connection. Making one sends nothing."""

    def __init__(self, client: Client, name: str = "S") -> None:
        self.client, self.name = client, name

    def api(self, verb: str, body: Any = None) -> Json:
        return self.client.api(f"STREAM.{verb}.{self.name}", body)

    def create(self, **config: Any) -> Json:
        return self.api("CREATE", {"name": self.name} | config)

    def update(self, **changes: Any) -> Json:
        """Read the configuration, change some fields and write it back."""
        return self.api("UPDATE", self.info()["config"] | changes)

    def info(self, **request: Any) -> Json:
        return ok(self.api("INFO", request or None))

    def state(self, *names: str) -> Any:
        """The whole state, one field of it, or a tuple of several."""
        state = self.info()["state"]
        return state if not names else state.get(names[0]) if len(names) == 1 else pick(state, *names)

    def span(self) -> tuple[int, int, int]:
        """Message count, first sequence and last sequence."""
        state = self.state()
        return state["messages"], state["first_seq"], state["last_seq"]

    def publish(self, subject: str, data: str | bytes = "x", headers: dict[str, str] | None = None) -> Json:
        return self.client.request(subject, data, headers).json()

    def publish_id(self, subject: str, message_id: str, data: str = "x") -> Json:
        return self.publish(subject, data, {"Nats-Msg-Id": message_id})

    def fill(self, *subjects: str) -> None:
        """Store one message on each subject; bodies count up from "1"."""
        for number, subject in enumerate(subjects, 1):
            ok(self.publish(subject, str(number)))

    def get(self, seq: int | None = None, **request: Any) -> Json:
        message: Json = ok(self.api("MSG.GET", request | ({"seq": seq} if seq else {})))["message"]
        return message

    def remove(self, seq: int) -> Json:
        return self.api("MSG.DELETE", {"seq": seq, "no_erase": True})

    def purge(self, **request: Any) -> Json:
        return self.api("PURGE", request or None)

    def messages(self) -> list[Json]:
        """Everything stored, in order, read without a consumer."""
        found: list[Json] = []
        while "message" in (
            reply := self.api("MSG.GET", {"seq": found[-1]["seq"] + 1 if found else 1, "next_by_subj": ">"})
        ):
            found.append(reply["message"])
        assert error(reply) == (404, 10037)
        return found

    def stored(self) -> list[int]:
        return [message["seq"] for message in self.messages()]

    def direct(self, **request: Any) -> Msg:
        return self.client.request(f"$JS.API.DIRECT.GET.{self.name}", json.dumps(request))

    def direct_batch(self, **request: Any) -> tuple[list[Msg], Msg]:
        """The messages of a batched direct get, and the status that ends it."""
        inbox, sid = self.client.inbox()
        self.client.pub(f"$JS.API.DIRECT.GET.{self.name}", json.dumps(request), inbox)
        return until_status(self.client, sid)

    def try_consumer(self, name: str = "C", action: str = "", **config: Any) -> Json:
        """Ask for a durable consumer, with explicit acks unless told otherwise."""
        config = {"durable_name": name, "ack_policy": "explicit"} | config
        request = {"stream_name": self.name, "config": config, "action": action}
        return self.client.api(f"CONSUMER.CREATE.{self.name}.{name}", request)

    def consumer(self, name: str = "C", **config: Any) -> Consumer:
        ok(self.try_consumer(name, **config))
        return Consumer(self.client, self.name, name)

    def ephemeral(self, **config: Any) -> Consumer:
        created = ok(self.client.api(f"CONSUMER.CREATE.{self.name}", {"stream_name": self.name, "config": config}))
        return Consumer(self.client, self.name, created["name"])

    def push(self, name: str = "C", **config: Any) -> tuple[Consumer, str]:
        """A durable push consumer, and the sid that receives from it."""
        inbox, sid = self.client.inbox()
        return self.consumer(name, deliver_subject=inbox, **config), sid

    def consumer_names(self) -> list[str]:
        return list(ok(self.client.api(f"CONSUMER.NAMES.{self.name}"))["consumers"])

    def sibling(self, name: str, **config: Any) -> Stream:
        """Create another stream over the same connection."""
        other = Stream(self.client, name)
        ok(other.create(**config))
        return other


class Consumer:
    """A handle on a consumer, over one connection. Making one sends nothing."""

    def __init__(self, client: Client, stream: str = "S", name: str = "C") -> None:
        self.client, self.stream, self.name = client, stream, name
        self.next_subject = f"$JS.API.CONSUMER.MSG.NEXT.{stream}.{name}"

    def api(self, verb: str, body: Any = None) -> Json:
        return self.client.api(f"CONSUMER.{verb}.{self.stream}.{self.name}", body)

    def info(self, *names: str) -> Any:
        """The whole info, one field of it, or a tuple of several."""
        info = ok(self.api("INFO"))
        return info if not names else info.get(names[0]) if len(names) == 1 else pick(info, *names)

    def position(self, which: str) -> tuple[int, int]:
        """Consumer and stream sequence of "delivered" or "ack_floor"."""
        return pick(self.info(which), "consumer_seq", "stream_seq")

    def update(self, **changes: Any) -> Json:
        config = self.info("config") | changes
        return self.api("CREATE", {"stream_name": self.stream, "config": config, "action": "update"})

    def pull(self, **request: Any) -> str:
        """Send a pull request and return the sid its answers arrive on."""
        inbox, sid = self.client.inbox()
        self.client.pub(self.next_subject, json.dumps(request), inbox)
        return sid

    def park(self, **request: Any) -> str:
        """Like `pull`, for a request that cannot be met yet: returns once it is waiting."""
        before = self.info("num_waiting")
        sid = self.pull(**request)
        eventually(lambda: self.info("num_waiting") == before + 1)
        return sid

    def take(self, count: int, **request: Any) -> list[Msg]:
        """Wait for exactly `count` messages."""
        return receive(self.client, self.pull(batch=count, **request), count)

    def one(self, **request: Any) -> Msg:
        return self.take(1, **request)[0]

    def available(self, wait_ms: int = 150) -> list[Msg]:
        """Whatever the consumer hands over within `wait_ms`."""
        messages, status = until_status(self.client, self.pull(batch=1000, expires=wait_ms * MS))
        assert status.status == (408, "Request Timeout")
        return messages

    def ack(self, *messages: Msg, body: str = "+ACK") -> None:
        """Acknowledge, and wait for the broker to confirm each one."""
        for msg in messages:
            assert msg.reply
            confirmation = self.client.request(msg.reply, body)
            assert (confirmation.status, confirmation.data) == (None, b"")


def stream(server: Server, name: str = "S", **config: Any) -> Stream:
    """Create a stream on a new connection. Stream "S" listens on "s.>" unless told otherwise."""
    if not {"subjects", "mirror", "sources"} & config.keys():
        config["subjects"] = [f"{name.lower()}.>"]
    handle = Stream(server.client(), name)
    ok(handle.create(**config))
    return handle


def backlog(server: Server, count: int, **config: Any) -> tuple[Stream, Consumer]:
    """Stream "S" with `count` messages on "s.a", and consumer "C" with that configuration."""
    handle = stream(server)
    handle.fill(*["s.a"] * count)
    return handle, handle.consumer(**config)


def listen(server: Server, subject: str) -> Client:
    """A new connection that is subscribed to `subject`."""
    client = server.client()
    client.sub(subject)
    return client


def restart(server: Server, number: int, *handles: Stream | Consumer) -> None:
    """Restart the broker with a signal and move the handles to a new connection."""
    server.restart(number)
    client = server.client()
    for handle in handles:
        handle.client = client


def settle(how: int) -> None:
    """A kill may lose a consumer's last moments of progress, though never a stored message."""
    time.sleep(1 if how == signal.SIGKILL else 0)


def receive(client: Client, sid: str, count: int) -> list[Msg]:
    messages = []
    for _ in range(count):
        messages.append(client.next(sid))
        assert messages[-1].status is None, f"unexpected status {messages[-1].status}"
    return messages


def until_status(client: Client, sid: str) -> tuple[list[Msg], Msg]:
    """The messages that come before the next status, and that status."""
    messages = []
    while (msg := client.next(sid)).status is None:
        messages.append(msg)
    return messages, msg


def left_over(messages: int, size: int) -> dict[str, str]:
    """The headers that say what a pull request was still owed when it ended."""
    return {"Nats-Pending-Messages": str(messages), "Nats-Pending-Bytes": str(size)}


def ordered(handle: Stream, **config: Any) -> tuple[Consumer, str]:
    """The push consumer that client libraries call ordered, and the sid that receives from it."""
    inbox, sid = handle.client.inbox()
    defaults = {
        "deliver_subject": inbox,
        "ack_policy": "none",
        "max_deliver": 1,
        "ack_wait": 22 * 3600 * SECOND,
        "flow_control": True,
        "idle_heartbeat": 5 * SECOND,
        "mem_storage": True,
        "num_replicas": 1,
    }
    return handle.ephemeral(**(defaults | config)), sid


class Stopwatch:
    def __init__(self) -> None:
        self.started = time.monotonic()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def sleep_until(self, seconds: float) -> None:
        time.sleep(max(0, seconds - self.seconds))


def attempt(msg: Msg) -> tuple[int, int]:
    """The delivery count and stream sequence of a delivered message."""
    return meta(msg).deliveries, meta(msg).stream_seq


def numbering(msg: Msg) -> tuple[int, int, int]:
    """The delivery count, stream sequence and consumer sequence of a delivered message."""
    return *attempt(msg), meta(msg).consumer_seq


def publish_batch(handle: Stream, batch_id: str, *subjects: str, commit: bool = True) -> Json | None:
    """Send an atomic batch; returns the answer to its commit."""
    for number, subject in enumerate(subjects, 1):
        headers = {"Nats-Batch-Id": batch_id, "Nats-Batch-Sequence": str(number)}
        if commit and number == len(subjects):
            return handle.publish(subject, str(number), headers | {"Nats-Batch-Commit": "1"})
        staged = handle.client.request(subject, str(number), headers)
        assert (staged.status, staged.data) == (None, b"")
    return None


def bucket(server: Server, history: int = 5, **config: Any) -> Stream:
    """The stream that client libraries create for key-value bucket "B"."""
    defaults = {
        "subjects": ["$KV.B.>"],
        "max_msgs_per_subject": history,
        "discard": "new",
        "allow_rollup_hdrs": True,
        "allow_direct": True,
        "deny_delete": True,
        "duplicate_window": 120 * SECOND,
        "max_consumers": -1,
        "max_msgs": -1,
        "num_replicas": 1,
    }
    return stream(server, "KV_B", **(defaults | config))


def snapshot(handle: Stream, **request: Any) -> tuple[Json, list[bytes]]:
    """The answer to a snapshot request and the chunks that follow it."""
    inbox, sid = handle.client.inbox()
    response = ok(handle.api("SNAPSHOT", {"deliver_subject": inbox} | request))
    chunks = []
    while (msg := handle.client.next(sid)).data:
        chunks.append(msg.data)
        if msg.reply:
            handle.client.pub(msg.reply)
    assert msg.status is None or msg.status[0] == 204
    return response, chunks


def restore(handle: Stream, taken: Json, chunks: list[bytes]) -> Json:
    target = ok(handle.api("RESTORE", {"config": taken["config"], "state": taken["state"]}))["deliver_subject"]
    for chunk in chunks:
        assert handle.client.request(target, chunk).data == b""
    return handle.client.request(target).json()
