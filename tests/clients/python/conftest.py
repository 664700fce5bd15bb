"""Runs `async def` tests, each with a broker from the conformance suite's fixtures."""

import asyncio
import inspect
import os

import pytest

from topology import net  # noqa: F401

PATIENCE_SECONDS = 60  # Only a failing test takes this long.


@pytest.fixture(autouse=True)
def several_shards(monkeypatch):
    monkeypatch.setenv("CORELAY_SHARDS", os.environ.get("CORELAY_SHARDS", "4"))


def pytest_pyfunc_call(pyfuncitem):
    if not inspect.iscoroutinefunction(pyfuncitem.obj):
        return None
    arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
    asyncio.run(asyncio.wait_for(pyfuncitem.obj(**arguments), PATIENCE_SECONDS))
    return True
