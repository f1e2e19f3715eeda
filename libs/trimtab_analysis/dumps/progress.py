"""How far a rank has come in each of its process groups. Every rank here is a global rank."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trimtab_core.frames import Frame

SEND = "send"
RECEIVE = "recv"


@dataclass(frozen=True, slots=True)
class Operation:
    """A collective, a send or a receive."""

    group: str
    # A collective's number in its group, which is the same on every member. 0 for the others.
    number: int = 0
    # Such as "all_reduce", `SEND` or `RECEIVE`. Empty if it is not known.
    name: str = ""
    # The other end of a send or a receive.
    peer: int | None = None
    # The shapes and types of its inputs, where they are known.
    shapes: tuple[tuple[int, ...], ...] = ()
    dtypes: tuple[str, ...] = ()
    # Whether the device is known to have begun it. NCCL tells that only with timing enabled.
    has_started: bool = False
    # The calls that enqueued it, outermost first.
    stack: tuple[Frame, ...] = ()


@dataclass(frozen=True, slots=True)
class Group:
    """One member's view of a process group."""

    # Every member, in the group's own order.
    ranks: Sequence[int]
    # The numbers of the last collective that the host has enqueued, and that is known to be done.
    enqueued: int
    completed: int
    # Such as "TENSOR_MODEL_PARALLEL_GROUP".
    description: str = ""
    # The last completed collective that is known to have needed every member.
    met: int = 0


@dataclass(frozen=True, slots=True)
class Progress:
    rank: int
    # By the group's name, which all of its members share. A group that is left out counts as one
    # in which the rank has enqueued nothing.
    groups: Mapping[str, Group]
    # What it has enqueued and not finished, oldest first. None leaves that to the groups' counts,
    # which show neither sends and receives nor the order across groups.
    pending: Sequence[Operation] | None = None
    # The last thing that it enqueued, if that is known.
    last: Operation | None = None
