"""The broker as a process: signals, descriptors, CPU and logs."""

import os
import resource
import select
import signal
import socket
import time
from contextlib import ExitStack, suppress
from functools import partial

import pytest

from jetstream_helpers import Stream, ok
from linux import cpu_share
from wire import HOST, TIMEOUT, eventually


def open_files_limit(soft, hard):
    return partial(resource.setrlimit, resource.RLIMIT_NOFILE, (soft, hard))


def backlog(server, subscribers, count):
    """Publishes `count` messages of 64 KiB, more than the subscribers' sockets hold."""
    for client in subscribers:
        client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        client.sub("feed")
    publisher = server.client()
    for number in range(count):
        publisher.pub("feed", bytes([number]) * 65536)
    publisher.flush()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_signal_flushes_waiting_output_closes_connections_and_exits_with_zero(server, number):
    idle, subscribers = server.client(), [server.client() for _ in range(3)]
    backlog(server, subscribers, 128)
    server.send_signal(number)
    for index in range(128):
        for client in subscribers:
            assert client.next().data == bytes([index]) * 65536
    assert all(client.closed() for client in [idle, *subscribers])
    assert server.process.wait(15) == 0


def test_a_signal_flushes_output_to_a_slow_worker_that_keeps_replying(server):
    worker = server.client()
    backlog(server, [worker], 64)
    server.send_signal(signal.SIGTERM)
    for index in range(64):
        assert worker.next().data == bytes([index]) * 65536
        # The broker may close once the last messages are in this machine's socket.
        with suppress(ConnectionError):
            worker.pub("done")
        time.sleep(0.02)
    assert server.process.wait(15) == 0


def test_a_subscriber_that_never_reads_does_not_prevent_the_exit(start):
    server = start(config='write_deadline: "1s"')
    backlog(server, [server.client()], 128)
    assert server.stop(signal.SIGTERM) == 0


def test_an_idle_broker_uses_no_cpu(server, relays):
    server.client().sub("quiet")
    assert relays(server)
    assert cpu_share(server.process.pid) < 0.1


def test_a_broker_whose_output_is_blocked_uses_no_cpu(server):
    backlog(server, [server.client()], 128)
    assert cpu_share(server.process.pid) < 0.1


def test_a_blocked_client_that_has_half_closed_uses_no_cpu(server):
    client = server.client()
    backlog(server, [client], 128)
    client.sock.shutdown(socket.SHUT_WR)
    assert cpu_share(server.process.pid) < 0.1


def test_a_port_in_use_is_one_line_and_exit_status_one(server, failed_start, relays):
    status, lines = failed_start(port=server.port)
    assert status == 1
    assert len(lines) == 1 and str(server.port) in lines[0] and "in use" in lines[0]
    assert relays(server)


def test_the_soft_limit_on_open_files_is_raised(start):
    server = start(preexec=open_files_limit(128, 1024))
    clients = [server.client() for _ in range(200)]
    assert len({client.info["client_id"] for client in clients}) == 200


def test_running_out_of_descriptors_pauses_accepting_until_some_are_free(start, relays):
    server = start(preexec=open_files_limit(128, 128))
    early = server.client()
    early.sub("a")
    with ExitStack() as stack:
        callers = [stack.enter_context(socket.create_connection((HOST, server.port), TIMEOUT)) for _ in range(140)]
        eventually(lambda: "too many open files" in server.log.lower())
        assert cpu_share(server.process.pid) < 0.2
        early.pub("a", "still served")
        assert early.next().data == b"still served"
        assert 0 < len(select.select(callers, [], [], 0)[0]) < len(callers)
        # Each caller that leaves makes room for one that waits, so none is turned away.
        while callers:
            greeted, _, _ = select.select(callers, [], [], TIMEOUT)
            assert greeted, "accepting never resumed"
            for caller in greeted:
                assert caller.recv(4096).startswith(b"INFO ")
                caller.close()
                callers.remove(caller)
    assert relays(server)
    assert len(server.log.splitlines()) < 100


@pytest.mark.parametrize("port", ["port", "http_port"])
def test_a_crowd_on_either_port_leaves_descriptors_for_many_new_streams(start, port):
    server = start(jetstream=True, monitor=True)
    client = server.client()
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (128, 128))
    with ExitStack() as stack:
        for _ in range(140):
            stack.enter_context(socket.create_connection((HOST, getattr(server, port)), TIMEOUT))
        eventually(lambda: len(os.listdir(f"/proc/{server.process.pid}/fd")) >= 88)
        # Their segments outnumber the reserve.
        for number in range(40):
            stream = Stream(client, f"S{number}")
            ok(stream.create(subjects=[f"s{number}"]))
            ok(stream.publish(f"s{number}", b"kept"))
        if port == "port":
            assert server.monitor("/healthz")["status"] == "ok"
    assert server.stop() == 0
    assert "[ERR]" not in server.log


def test_a_trace_shows_operations_but_no_credentials(start):
    server = start("-V")
    bodies = [
        '{"verbose":false,"user":"ann","pass":"hush-1"}',
        '{"verbose":false,"auth_token":"hush-2"}',
        '{"verbose":false, "pass" : "a \\" hush-3, b", "auth_token":"hush-4"}',
        '{"verbose":false,"PASS":"hush-5","p\\u0061ss":"hush-6"}',
    ]
    for body in bodies:
        client = server.client(handshake=False)
        client.send(f"CONNECT {body}\r\n")
        client.flush()
    client.sub("traced.*")
    client.pub("traced.subject", "traced-payload")
    client.next()
    assert server.stop() == 0
    for expected in ["CONNECT", "SUB traced.*", "PUB traced.subject", "MSG traced.subject", "traced-payload"]:
        assert expected in server.log
    assert "hush" not in server.log


def test_a_client_cannot_forge_log_lines(start):
    server = start("-DV")
    client = server.client(name="x\nforged by name")
    client.pub("a", "x\nforged by payload \x1b[2J")
    client.flush()
    assert server.stop() == 0
    assert "forged by payload" in server.log
    assert "\nforged" not in server.log and "\x1b[2J" not in server.log
