"""The checks that need an NVIDIA GPU. TEST_DEVICE=cpu tries out those that can do without."""

import os
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch

from tests.support.stack import TRIMTAB
from tests.torch.forking import SERVER, VARIABLES

_ON_CPU = os.environ.get("TEST_DEVICE") == "cpu"
_JOBS = Path(__file__).with_name("jobs.py")


@pytest.fixture(scope="session", autouse=True)
def gpus():
    """How many there are. With none, the run stops, since skipping would look like passing."""
    if not _ON_CPU and not torch.cuda.is_available():
        pytest.exit(
            f"PyTorch {torch.__version__} sees no CUDA device. These checks need an NVIDIA GPU, "
            "its driver and a CUDA build of PyTorch.",
            returncode=1,
        )
    return 0 if _ON_CPU else torch.cuda.device_count()


@pytest.fixture
def real_gpu(gpus):
    if not gpus:
        pytest.skip("has no meaning on the CPU")


@pytest.fixture
def two_devices(gpus):
    if gpus == 1:
        pytest.skip("NCCL needs a GPU for each of two ranks")


@pytest.fixture
def watched(stack, name, tmp_path):
    """Runs one of `jobs.py` under `trimtab run`, until the block ends."""

    @contextmanager
    def run(job, *flags, ranks=0, env=None):
        launcher = (SERVER, "ranks", ranks) if ranks else ()
        command = (TRIMTAB, "run", "--name", name, *flags, "--", sys.executable, *launcher)
        variables = {
            **VARIABLES,
            "NCCL_SOCKET_IFNAME": "lo",
            "TMPDIR": str(tmp_path),
            **(env or {}),
        }
        with stack.spawn(*command, _JOBS, job, env=variables, cwd=tmp_path) as process:
            try:
                yield process
            finally:
                process.terminate()
                process.wait()

    return run
