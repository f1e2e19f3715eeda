"""What each kind of collective promises, which decides what its state on one rank proves."""

import math
from collections.abc import Hashable

from trimtab_analysis.dumps.progress import Operation

_ROOTED = ("broadcast", "reduce", "gather", "scatter", "coalesced")
_SAME_INPUTS = (
    "all_reduce",
    "broadcast",
    "reduce",
    "all_gather_base",
    "reduce_scatter_base",
    "all_gather_into_tensor_coalesced",
    "reduce_scatter_tensor_coalesced",
    "allreduce_coalesced",
)


def needs_everyone(operation: Operation) -> bool:
    """Whether no member can finish it before all have begun it. A broadcast's root can."""
    return (
        operation.peer is None
        and not operation.name.startswith(("broadcast", "reduce_oop"))
        and operation.name not in _ROOTED
    )


def signature(operation: Operation) -> Hashable:
    """What every member must agree on. The sizes of an all-to-all, for one, differ by design."""
    if operation.name not in _SAME_INPUTS:
        return operation.name
    return operation.name, sum(map(math.prod, operation.shapes)), operation.dtypes
