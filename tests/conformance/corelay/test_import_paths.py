"""The work of one message through service imports is bounded, and wide or deep configs lose nothing to the bound."""

from __future__ import annotations

import pytest

from access_helpers import accounts, imported, imports
from wire import Client, Server, eventually

EXCESS = "did not take all its paths"
KINDS = {
    "plain": None,
    "traced": {"Nats-Trace-Dest": "trace"},
    "dry run": {"Nats-Trace-Dest": "trace", "Nats-Trace-Only": "true"},
}


def log_in(server: Server, account: str) -> Client:
    return server.client(user=account.lower(), **{"pass": "pw"})


def publish(client: Client, headers: dict[str, str] | None) -> None:
    """Returns once the broker has taken the request along its paths, which is slow in an unoptimised build."""
    client.pub("s0", "hello", reply="answer", headers=headers)
    client.send("PING\r\n")
    assert client.control(timeout=60) == b"PONG"


def exporting(subject: str) -> str:
    return f'exports: [{{service: "{subject}", allow_trace: true}}]\n'


def layers(*widths: int) -> str:
    """Account `L<layer>N<number>` exports `s<layer>`, and passes it on to every account of the next layer."""
    bodies = {}
    for layer, (width, next_width) in enumerate(zip(widths, [*widths[1:], 0], strict=True)):
        onward = [imported("service", f"L{layer + 1}N{n}", f"s{layer + 1}", f"to: s{layer}") for n in range(next_width)]
        bodies |= {f"L{layer}N{n}": exporting(f"s{layer}") + imports(*onward) for n in range(width)}
    return accounts(**bodies)


@pytest.mark.parametrize("kind", KINDS)
def test_a_path_ends_where_it_returns_to_an_export(start, kind):
    """Each of 12 branches comes back once, and from there reaches the other 11, as in nats-server."""
    others = [f"B{number}" for number in range(12)]
    back = exporting("y") + imports(imported("service", "A", "back", "to: z")) + "mappings: {y: z}"
    onward = imports(*(imported("service", other, "y", "to: x") for other in others))
    server = start(config=accounts(A=exporting("back") + onward + "mappings: {back: x}", **dict.fromkeys(others, back)))
    client, branch = log_in(server, "A"), log_in(server, "B0")
    client.sub("x")
    branch.sub("z")
    client.pub("x", "hello", headers=KINDS[kind])
    assert (len(client.take()), len(branch.take())) == ((0, 0) if kind == "dry run" else (13, 12))


@pytest.mark.parametrize("kind", KINDS)
def test_paths_that_multiply_without_a_cycle_are_cut_short_and_spare_the_later_imports(start, kind):
    server = start(config=layers(1, *[3] * 30))
    client, last = log_in(server, "L0N0"), log_in(server, "L1N2")
    last.sub("s1")
    publish(client, KINDS[kind])
    assert len(last.take()) == (kind != "dry run")
    eventually(lambda: EXCESS in server.log)


@pytest.mark.parametrize(
    ("widths", "copies"),
    [((1, 1000, 1, 1), 1000), ((1, *[2, 1] * 8), 256), ((1,) * 1001, 1)],
    ids=["wide", "diamonds", "deep"],
)
def test_every_path_of_a_large_config_is_taken_and_leads_a_response_back(start, widths, copies):
    server = start(config=layers(*widths))
    client, service = log_in(server, "L0N0"), log_in(server, f"L{len(widths) - 1}N0")
    client.sub("answer")
    service.sub(f"s{len(widths) - 1}")
    for headers in (None, KINDS["traced"]):
        publish(client, headers)
        requests = [service.next() for _ in range(copies)]
        service.pub(requests[-1].reply, "done")
        assert client.next().data == b"done"
    assert EXCESS not in server.log


def test_a_chain_beyond_the_limit_ends_with_a_line_in_the_log(start):
    server = start(config=layers(*[1] * 1100))
    client, near, far = (log_in(server, f"L{layer}N0") for layer in (0, 1024, 1025))
    near.sub("s1024")
    far.sub("s1025")
    publish(client, KINDS["traced"])
    assert (len(near.take()), len(far.take())) == (1, 0)
    eventually(lambda: EXCESS in server.log)


def test_too_many_unanswered_requests_refuse_a_new_one_and_forget_no_earlier_one(start):
    asking = imports(imported("service", "B", "slow"), imported("service", "B", "other"))
    server = start(config="max_control_line: 128KB\n" + accounts(A=asking, B=exporting("*")))
    asker, service = log_in(server, "A"), log_in(server, "B")
    requests = service.sub("*")
    service.flush()
    first_inbox, first = asker.inbox()
    asker.pub("slow", b"", first_inbox)
    for _ in range(2048):
        asker.pub("slow", b"", "r" * (64 << 10))
    assert asker.request("slow").status[0] == 503
    eventually(lambda: "too many earlier ones await a response" in server.log)
    service.pub(service.next(requests).reply, b"late")
    assert asker.next(first).data == b"late"
    asker.pub("other", b"", "inbox")
    assert any(service.next(requests).subject == "other" for _ in range(2049))
