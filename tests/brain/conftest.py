import pytest

from tests.input.inline import InlineShell
from tests.support.brain import Wire


@pytest.fixture
def shell(stack):
    return InlineShell(stack)


@pytest.fixture
def wire(stack):
    with Wire(stack) as connected:
        yield connected
