"""A real nats-server beside corelay. $NATS_SERVER and $NATS_CLI name its programs."""

import os
import subprocess

import pytest


@pytest.fixture
def peer(start, monkeypatch):
    """`peer(*flags, config=None)` runs nats-server with JetStream."""

    def peer(*flags, config=None):
        with monkeypatch.context() as patch:
            patch.setenv("SERVER_BIN", os.environ["NATS_SERVER"])
            return start(*flags, config=config, jetstream=True)

    return peer


@pytest.fixture
def store(tmp_path):
    return tmp_path / "imported"


@pytest.fixture
def import_command(store):
    def import_command(source, *flags, url=None):
        url = url or f"nats://127.0.0.1:{source.port}"
        return [os.environ["SERVER_BIN"], "store", "import", "--from", url, "--store-dir", str(store), *flags]

    return import_command


@pytest.fixture
def run_import(import_command):
    """`run_import(source, *flags, status=0)` gives all that the import printed."""

    def run_import(source, *flags, status=0, url=None):
        result = subprocess.run(
            import_command(source, *flags, url=url), capture_output=True, text=True, timeout=120, check=False
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    return run_import


@pytest.fixture
def serve(start, store):
    """`serve(config=None)` runs corelay on the imported store."""
    return lambda config=None: start("-js", "-sd", str(store), config=config)


@pytest.fixture
def failed_start():
    """`failed_start(directory)` gives what a broker says as it refuses that store."""

    def failed_start(directory):
        command = [os.environ["SERVER_BIN"], "-a", "127.0.0.1", "-p", "-1", "-js", "-sd", directory]
        return subprocess.run(command, capture_output=True, text=True, timeout=15, check=False).stderr

    return failed_start
