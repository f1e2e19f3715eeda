import pytest

from tests.support.brain import Wire
from tests.support.inline import InlineShell


@pytest.fixture
def shell(stack):
    return InlineShell(stack)


@pytest.fixture
def wire(stack):
    with Wire(stack) as connected:
        yield connected
