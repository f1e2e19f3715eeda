"""Traces PyTorch by wrapping a few of its functions. Only this package imports `torch`."""

from trimtab._job import is_disabled
from trimtab.errors import WrongStateError

_installed = False


def trace_torch() -> None:
    """Record PyTorch's steps, passes, data loading, saves and collectives, with no other edit.

    Call it before training starts. The process joins its run at the first of those, as
    `trimtab.init()` would; call that first to choose the job's name.
    """
    global _installed
    if _installed or is_disabled():
        return
    try:
        import torch  # noqa: F401
    except ImportError as error:
        raise WrongStateError("trace_torch needs PyTorch; `pip install torch`") from error
    from trimtab._torch import collectives, ddp, training

    _installed = True
    training.install()
    collectives.install()
    ddp.install()
