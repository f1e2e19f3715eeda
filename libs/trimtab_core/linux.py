"""The two `prctl` calls that the standard library lacks."""

import ctypes

_libc = ctypes.CDLL(None, use_errno=True)
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def signal_when_parent_ends(number: int) -> None:
    """Have this process signalled when the thread that forked it ends. Call it before exec."""
    _libc.prctl(_PR_SET_PDEATHSIG, number, 0, 0, 0)


def adopt_orphans() -> None:
    """Become the parent of any descendant whose own parent ends. The caller must reap them."""
    _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
