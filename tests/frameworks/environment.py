"""The Python that has the frameworks, and nothing of Trimtab's."""

import os
from pathlib import Path

# Not resolved, since a virtual environment's Python is a link to another.
PYTHON = Path(os.environ.get("FRAMEWORKS_PYTHON", ".venv-frameworks/bin/python")).absolute()
VARIABLES = {
    "PATH": f"{PYTHON.parent}{os.pathsep}{os.environ['PATH']}",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    "DS_ACCELERATOR": "cpu",
    "JAX_PLATFORMS": "cpu",
}
