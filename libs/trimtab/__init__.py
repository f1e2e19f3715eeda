"""Trimtab's SDK: `init` for a training program, `Client` and `AsyncClient` for everything else."""

import importlib
from typing import TYPE_CHECKING, Any

from trimtab import errors
from trimtab.errors import TrimtabError

if TYPE_CHECKING:
    from trimtab._client import AsyncClient, Client
    from trimtab._job import Job, init
    from trimtab_core.tls import Tls

__all__ = ["AsyncClient", "Client", "Job", "Tls", "TrimtabError", "errors", "init", "trace_torch"]

# Loaded on first use, so that `import trimtab` does not pay for gRPC and the generated code.
_MODULE_OF = {
    "AsyncClient": "trimtab._client",
    "Client": "trimtab._client",
    "Job": "trimtab._job",
    "Tls": "trimtab_core.tls",
    "init": "trimtab._job",
}


def trace_torch() -> None:
    """Watch PyTorch and the other frameworks as `trimtab run` does, with no other edit.

    Call it before training starts. The process joins its run when its first step ends, as
    `trimtab.init()` would; call that first to choose the job's name.
    """
    importlib.import_module("trimtab.integrations").load_built_in()


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'trimtab' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
