import pytest

from tests.torch.forking import fork_server


@pytest.fixture(scope="session")
def run_forked():
    """Runs a script in a Python that has imported PyTorch, and nothing of ours."""
    with fork_server() as run:
        yield run
