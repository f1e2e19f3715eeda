import pytest

from tests.support.console import CONSOLE, Visitor
from trimtab_core.access.sign_in import sign_in_link


@pytest.fixture
def admin(stack):
    return Visitor.admin(stack)


@pytest.fixture
def link(stack):
    return sign_in_link(f"http://{stack.address(CONSOLE, 'http')}", stack.token())
