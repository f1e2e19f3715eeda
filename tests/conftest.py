import signal
import uuid

import pytest
from hypothesis import settings

from tests.support.stack import Stack

# A file's tests stay on one worker, and so do these folders', which share a suite of their own.
_ONE_WORKER = ("input", "security")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
# A shell starts a background command with SIGINT ignored, and our children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    # The longest go first, so that no worker is left with one at the end.
    items.sort(key=lambda item: item.path.parent.name not in ("faults", *_ONE_WORKER))
    for item in items:
        folder, file = item.path.parent.name, item.nodeid.partition("::")[0]
        item.add_marker(pytest.mark.xdist_group(folder if folder in _ONE_WORKER else file))
        if "stack" in item.fixturenames:
            item.add_marker("server")


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """Shared by all tests, so each uses names of its own and leaves it healthy."""
    with Stack(tmp_path_factory.mktemp("home")) as running:
        yield running


@pytest.fixture
def client(stack):
    with stack.client() as connected:
        yield connected


@pytest.fixture
def name():
    """A name for a job or an experiment that no other test uses."""
    return f"test/{uuid.uuid4().hex[:12]}"


@pytest.fixture
def job(stack, name):
    """The name of a job that has run once."""
    stack.cli("run", "--name", name, "--", "true")
    return name
