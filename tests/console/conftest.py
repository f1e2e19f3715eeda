import pytest

from tests.support.console import Visitor


@pytest.fixture
def admin(stack):
    return Visitor.admin(stack)


@pytest.fixture(scope="session")
def link(stack):
    return stack.json("up")["console_link"]
