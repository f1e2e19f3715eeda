"""Saves of PyTorch's tensors by safetensors."""

import sys

from trimtab import Job
from trimtab.integrations._dynamo import replace
from trimtab.integrations.pytorch import as_checkpoint


def install(job: Job) -> None:
    replace("save_file", as_checkpoint, sys.modules["safetensors.torch"])
