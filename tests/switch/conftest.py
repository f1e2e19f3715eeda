import pytest

from tests.support.brain import Wire
from tests.support.inline import InlineShell
from tests.support.waiting import PATIENCE_SECONDS
from trimtab import AsyncClient


@pytest.fixture
def shell(stack):
    return InlineShell(stack)


@pytest.fixture
def run_once(stack):
    """Tells the collector of a whole run of a job, without the cost of `trimtab run`."""
    with Wire(stack) as wire:
        yield lambda job: wire.run(job, 0)


@pytest.fixture
def job(run_once, name):
    run_once(name)
    return name


@pytest.fixture(autouse=True)
def wait_for_ranks(monkeypatch):
    """Sets how long `on` and `off` wait. Their own 3 s is too short for a busy test machine."""

    def set_to(seconds):
        for method in (AsyncClient.trace_on, AsyncClient.trace_off):
            monkeypatch.setitem(method.__kwdefaults__, "wait_seconds", seconds)

    set_to(PATIENCE_SECONDS)
    return set_to
