import pytest

from tests.frameworks.environment import PYTHON


@pytest.fixture(scope="session", autouse=True)
def _frameworks():
    if not PYTHON.exists():
        pytest.fail(f"{PYTHON} is missing; set FRAMEWORKS_PYTHON to a Python with the frameworks")
