import pytest

from tests.support.certificates import Authority
from tests.support.secured import SecuredStack


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "secured" in item.fixturenames:
            item.add_marker("server")


@pytest.fixture(scope="session")
def stranger(tmp_path_factory):
    """A certificate that is sound in itself, from an authority that nobody here trusts."""
    return Authority(tmp_path_factory.mktemp("stranger")).issue("stranger")


@pytest.fixture(scope="package")
def secured(tmp_path_factory):
    with SecuredStack(tmp_path_factory.mktemp("secured"), TRIMTAB_LOG_LEVEL="debug") as running:
        yield running
