import pytest

from tests.support.brain import Wire


@pytest.fixture
def wire(stack):
    with Wire(stack) as connected:
        yield connected
