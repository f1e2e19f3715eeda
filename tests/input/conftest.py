import pytest

from tests.input.bystander import Bystander
from tests.input.caller import Caller
from tests.support.stack import Stack


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "odd_stack" in item.fixturenames:
            item.add_marker("server")


@pytest.fixture(scope="package")
def odd_stack(tmp_path_factory):
    """Apart from the shared one, whose lists and logs other tests read."""
    folder = tmp_path_factory.mktemp("odd") / "a" / "b"
    folder.mkdir(parents=True)
    stack = Stack(folder / "home")
    stack.cli("up", "--detach", "--free-ports", cwd=folder)
    yield stack
    stack.down()


@pytest.fixture
def caller(odd_stack):
    with Caller(odd_stack) as opened:
        yield opened


@pytest.fixture
def bystander(odd_stack):
    return Bystander(odd_stack)
