import pytest

from tests.support.inline import InlineShell


@pytest.fixture
def cli(stack):
    return InlineShell(stack).cli
