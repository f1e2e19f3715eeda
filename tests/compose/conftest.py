"""Runs the shipped compose files in the Docker engine at hand, on their default ports.

The engine must have the image trimtab:dev.
"""

import pytest

from tests.compose.project import NAME, Project
from tests.support.deployed import START_SECONDS, connected


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(START_SECONDS + 300))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.failed and (compose := item.funcargs.get("compose")):
        report.sections.append(("compose", compose("logs", "--tail=20", check=False)))
    return report


@pytest.fixture(scope="session")
def compose():
    project = Project()
    project.remove()
    yield project
    project.remove()


@pytest.fixture(scope="session")
def stack(compose, tmp_path_factory):
    compose.up()
    with connected(tmp_path_factory.mktemp("home"), "compose", f"--project={NAME}") as connection:
        yield connection
