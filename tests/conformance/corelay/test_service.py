"""corelay as a service: reloads that fail, JSON logs, a stalled log, systemd and shell completions."""

import json
import os
import signal
import socket
import subprocess
import time

import pytest

from wire import HOST, TIMEOUT, eventually


def failed_reload(server, config):
    """Returns the line that says why."""

    def failures():
        return [line for line in server.log.splitlines() if "Failed to reload" in line]

    before = len(failures())
    (server.folder / "server.conf").write_text(config)
    server.send_signal(signal.SIGHUP)
    return eventually(lambda: failures()[before:])[0]


def test_a_refused_change_is_named(start):
    server = start(config="")
    for change, name in [
        ("server_name: two", "server_name"),
        ("corelay { spin: 7ms }", "spin"),
        ("jetstream { store_dir: server.conf }", "server.conf/jetstream"),
        (f'websocket {{ listen: "{HOST}:-1", no_tls: true }}', "websocket"),
        ("max_paylod: 1", "server.conf:1"),
    ]:
        assert name in failed_reload(server, change)


def test_a_file_that_cannot_be_written_undoes_the_whole_reload(start, tmp_path):
    server, files = start(config="max_payload: 100"), tmp_path / "files"
    files.mkdir()
    good = {"pid_file": files / "pid", "ports_file_dir": files, "log_file": files / "log"}
    for key in good:
        paths = good | {key: tmp_path / "missing" / "x"}
        config = "max_payload: 200\ndebug: true\n" + "".join(f'{key}: "{path}"\n' for key, path in paths.items())
        assert "missing/x" in failed_reload(server, config)
        assert server.client().info["max_payload"] == 100 and not any(files.iterdir())
    assert "[DBG]" not in server.log


def test_json_logs_keep_a_clients_text_as_text(start):
    server = start("-V", config="corelay { log_format: json }")
    client = server.client()
    client.pub('"},{"level":"forged\\', "\n")
    client.flush()
    assert server.stop() == 0
    events = [json.loads(line) for line in server.log.splitlines()]
    assert all(list(event) == ["time", "level", "pid", "msg"] for event in events)
    assert [event["level"] for event in events if '"},{"level":"forged\\' in event["msg"]] == ["trace"]
    assert (events[-1]["msg"], events[-1]["pid"]) == ("Server exiting", server.process.pid)


def test_a_syslog_daemon_that_reads_nothing_holds_up_no_client(start, tmp_path, relays):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as daemon:
        daemon.bind(str(tmp_path / "log"))
        server = start("-V", config=f'remote_syslog: "unix://{tmp_path}/log"')
        client = server.client()
        for _ in range(2000):
            client.pub("a", "x" * 500)
        client.flush()
        assert relays(server)
        assert f"[{server.process.pid}]: ".encode() in daemon.recv(4096)


@pytest.mark.parametrize("is_abstract", [False, True], ids=["path", "abstract"])
def test_systemd_hears_of_readiness_reloads_and_the_end(start, tmp_path, monkeypatch, is_abstract):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("\0" * is_abstract + str(tmp_path / "notify"))
        manager.settimeout(TIMEOUT)
        monkeypatch.setenv("NOTIFY_SOCKET", "@" * is_abstract + str(tmp_path / "notify"))

        def state():
            return dict(line.split("=") for line in manager.recv(4096).decode().splitlines())

        server = start(config="")
        assert state() == {"READY": "1"}
        for config in ["debug: true", "broken: ["]:
            (server.folder / "server.conf").write_text(config)
            before = time.monotonic_ns() // 1000
            server.send_signal(signal.SIGHUP)
            reloading = state()
            assert reloading["RELOADING"] == "1"
            assert before <= int(reloading["MONOTONIC_USEC"]) <= time.monotonic_ns() // 1000
            assert state() == {"READY": "1"}
        server.client()
        server.send_signal(signal.SIGUSR2)
        stopping = state()
        assert stopping["STOPPING"] == "1" and int(stopping["EXTEND_TIMEOUT_USEC"]) > 120e6


def test_completions_offer_flags_and_subcommands():
    def script(shell):
        command = [os.environ["SERVER_BIN"], "completions", shell]
        return subprocess.run(command, capture_output=True, text=True, timeout=15, check=True).stdout

    def completed(*words):
        call = f"COMP_WORDS=(corelay {' '.join(words)}); COMP_CWORD={len(words)}"
        call += '; _corelay corelay "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}"'
        done = subprocess.run(["bash"], input=script("bash") + call, capture_output=True, text=True, check=True)
        return done.stdout.split()

    assert completed("--shar") == ["--shards"] and completed("be") == ["bench"]
    assert completed("bench", "compare", "--pe") == ["--peer"]
    assert all("shards" in script(shell) for shell in ["zsh", "fish"])
