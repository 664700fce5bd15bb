"""Steering a running server: `--signal`, the ports file, lame duck mode, and reloads of limits and logging."""

import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest

from wire import HOST, Client, eventually

LAME_DUCK = 'lame_duck_grace_period: "{}"\nlame_duck_duration: "30s"'


def send(request):
    command = [os.environ["SERVER_BIN"], "--signal", request]
    return subprocess.run(command, capture_output=True, timeout=15, check=False).returncode


def hang_up(server, config, outcome="Reloaded server configuration", log=None):
    """Rewrites the config file, sends SIGHUP and waits for one more `outcome` in the log."""

    def count():
        return (server.log if log is None else log.read_text() if log.exists() else "").count(outcome)

    before = count()
    (server.folder / "server.conf").write_text(config)
    server.send_signal(signal.SIGHUP)
    eventually(lambda: count() > before)


@pytest.mark.parametrize(("command", "status"), [("stop", -signal.SIGKILL), ("quit", 0), ("term", 0), ("ldm", 0)])
def test_signal_ends_the_process_that_it_names(server, command, status):
    eventually(lambda: "Server is ready" in server.log)
    assert send(f"{command}={server.process.pid}") == 0
    assert server.process.wait(15) == status


def test_signal_takes_a_pid_file_and_refuses_what_it_does_not_know(start, tmp_path):
    server = start("-P", str(tmp_path / "pid"), config="max_payload: 100")
    server.client()
    assert send(f"halt={server.process.pid}") == 1 and send(f"quit={tmp_path}/missing") == 1
    (server.folder / "server.conf").write_text("max_payload: 200")
    assert send(f"reload={tmp_path}/pid") == 0
    eventually(lambda: server.client().info["max_payload"] == 200)


def test_the_ports_file_names_a_free_port_follows_a_reload_and_goes_at_exit(tmp_path):
    first, second, config = tmp_path / "first", tmp_path / "second", tmp_path / "server.conf"
    first.mkdir()
    second.mkdir()
    text = f'websocket {{ listen: "{HOST}:-1", no_tls: true }}\nports_file_dir: '
    config.write_text(f'{text}"{first}"')
    binary = os.environ["SERVER_BIN"]
    with subprocess.Popen([binary, "-a", HOST, "-p", "-1", "-c", config], stderr=subprocess.DEVNULL) as process:
        try:
            name = f"{Path(binary).name}_{process.pid}.ports"
            ports = json.loads(eventually(lambda: (first / name).exists() and (first / name).read_text()))
            assert list(ports) == ["nats", "websocket"] and ports["websocket"][0].startswith(f"ws://{HOST}:")
            (url,) = ports["nats"]
            client = Client(int(url.removeprefix(f"nats://{HOST}:")))
            config.write_text(f'{text}"{second}"')
            process.send_signal(signal.SIGHUP)
            eventually(lambda: (second / name).exists() and not (first / name).exists())
            client.flush()
            client.close()
            process.send_signal(signal.SIGINT)
            assert process.wait(15) == 0 and not any(second.iterdir())
        finally:
            process.kill()


def test_lame_duck_outlasts_sigterm_but_not_sigint(start):
    server = start(config=LAME_DUCK.format("25s"))
    client = server.client(protocol=1)
    server.send_signal(signal.SIGUSR2)
    eventually(lambda: client.flush() or client.info.get("ldm"))
    server.send_signal(signal.SIGTERM)
    assert not client.closed(0.3)
    assert server.stop(signal.SIGINT) == 0


def test_lame_duck_closes_clients_one_at_a_time_and_without_an_error(start):
    server = start(config=LAME_DUCK.format("100ms"))
    clients = [server.client() for _ in range(3)]
    began = time.monotonic()
    server.send_signal(signal.SIGUSR2)
    assert not any(line.startswith(b"-ERR") for client in clients for line in client.last_words())
    assert time.monotonic() - began > 1
    assert server.process.wait(15) == 0


def test_a_lowered_max_connections_closes_the_excess_and_a_raised_one_admits_more(start):
    server = start(config="max_connections: 10")
    clients = [server.client() for _ in range(5)]
    hang_up(server, "max_connections: 2")

    def answer(client):
        client.send("PING\r\n")
        return client.control()

    assert sorted(map(answer, clients)) == [b"-ERR 'maximum connections exceeded'"] * 3 + [b"PONG"] * 2
    assert server.client(handshake=False).last_words() == [b"-ERR 'maximum connections exceeded'"]
    hang_up(server, "max_connections: 10")
    server.client()


def test_flags_still_win_after_a_reload(start):
    server = start("-D", config="max_payload: 100")
    hang_up(server, "debug: false\nmax_payload: 200")
    assert server.client().info["max_payload"] == 200
    eventually(lambda: "[DBG]" in server.log.split("Reloaded server configuration")[1])


def test_what_needs_a_restart_spoils_the_whole_reload(start):
    server = start(config="max_payload: 100")
    for change in ["max_pending: 9MB", "max_subs: 5", 'lame_duck_duration: "1m"', "logfile_size_limit: 1MB"]:
        hang_up(server, f"max_payload: 200\n{change}", "Failed to reload server configuration")
        assert server.client().info["max_payload"] == 100, change


def test_a_reload_moves_the_log_and_the_pid_file_and_turns_tracing_on_and_off(start, tmp_path):
    server, log = start(config=""), tmp_path / "moved.log"
    client = server.client()
    for trace, subject in [("false", "before"), ("true", "during"), ("false", "after")]:
        hang_up(server, f'log_file: "{log}"\npid_file: "{tmp_path}/pid"\ntrace: {trace}', log=log)
        client.pub(f"sent.{subject}")
        client.flush()
    server.stop()
    assert [f"sent.{subject}" in log.read_text() for subject in ["before", "during", "after"]] == [False, True, False]
    assert (tmp_path / "pid").read_text() == str(server.process.pid)


def test_a_full_log_is_rotated_and_only_its_oldest_backups_are_removed(start, tmp_path):
    log, bystander = tmp_path / "broker.log", tmp_path / "broker.log.2020.notes"
    bystander.write_text("mine")
    server = start("-V", config=f'log_file: "{log}"\nlogfile_size_limit: 2000\nlogfile_max_num: 3')
    client = server.client()
    for number in range(100):
        client.pub(f"sent.{number}.end")
    client.flush()
    server.stop()
    backups = sorted(set(tmp_path.glob("broker.log.*")) - {bystander})
    assert len(backups) == 2 and bystander.exists()
    assert all(2000 < backup.stat().st_size < 3000 for backup in backups)
    text = "".join(path.read_text() for path in [*backups, log])
    kept = [number for number in range(100) if f"sent.{number}.end" in text]
    assert 0 < kept[0] < 95 and kept == list(range(kept[0], 100))


@pytest.mark.parametrize("scheme", ["udp", "tcp"])
def test_remote_syslog_gets_each_event_with_its_severity(start, scheme):
    with socket.socket(type=socket.SOCK_DGRAM if scheme == "udp" else socket.SOCK_STREAM) as daemon:
        daemon.bind((HOST, 0))
        daemon.settimeout(10)
        if scheme == "tcp":
            daemon.listen()
        server = start(config=f'remote_syslog: "{scheme}://{HOST}:{daemon.getsockname()[1]}"')
        with daemon.accept()[0] if scheme == "tcp" else daemon.dup() as source, source.makefile() as lines:
            source.settimeout(10)
            ready = next(line for line in lines if "Server is ready" in line)
    tag = f"{Path(os.environ['SERVER_BIN']).name}[{server.process.pid}]"
    assert ready.startswith("<5>20") and ready.endswith(f" {socket.gethostname()} {tag}: Server is ready\n")
    assert server.log == ""


def test_a_plaintext_password_is_warned_of_and_no_reload_logs_it(start):
    server = start("-DV", config="authorization { user: ann, password: hush-1 }")
    eventually(lambda: "[WRN] Plaintext passwords detected" in server.log)
    hang_up(server, "authorization { user: ann, password: hush-2 }")
    assert "Reloaded: authorization" in server.log and "hush" not in server.log
