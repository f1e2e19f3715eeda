"""Saves of PyTorch's tensors by safetensors."""

import sys

from trimtab import Job
from trimtab.integrations.pytorch.hooks import watch_saves


def install(job: Job) -> None:
    watch_saves("save_file", sys.modules["safetensors.torch"])
