"""Works out which of a job's Pythons are ranks, which are their workers, and which launch them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from trimtab.probe.placement import rank_from_variables
from trimtab_cli.launch.post_mortem.processes import Python
from trimtab_core.errors import InvalidInputError


class Ranks:
    def __init__(self, pythons: Sequence[Python]) -> None:
        self.children: dict[Python | None, list[Python]] = defaultdict(list)
        for python in pythons:
            self.children[python.parent].append(python)
        self._spawned = dict(each.notes["child"] for each in pythons if "child" in each.notes)

    def of(self, python: Python) -> int | None:
        """The rank that the process is, or works for."""
        if (own := self._own(python)) is not None:
            return own
        return self.of(python.parent) if python.parent else None

    def is_rank(self, python: Python) -> bool:
        """A process inherits its rank's variables, and after a fork its process group too."""
        own, parent = self._own(python), python.parent
        if own is None or parent is None or "stepping" in python.notes:
            return own is not None
        return own != self.of(parent)

    def is_replaced(self, python: Python) -> bool:
        """Whether its parent has started another in its place since it ended."""
        if python.ended_ns is None or python.left_ns is None:
            return False
        return any(
            each.started_ns > python.left_ns and self.of(each) == self.of(python)
            for each in self.children[python.parent]
        )

    def _own(self, python: Python) -> int | None:
        notes = python.notes
        for key in ("stepping", "framework_rank", "index"):
            if isinstance(notes.get(key), int):
                return int(notes[key])
        if python.pid in self._spawned:
            return int(self._spawned[python.pid])
        if self._launches(python):
            return None
        if python.parent is not None and python.variables == python.parent.variables:
            return None
        # A script that nothing has numbered is the only rank, or Lightning's first.
        return _from_variables(python.variables) or 0

    def _launches(self, python: Python) -> bool:
        """Lightning's first rank starts the others, and gives them no RANK."""
        for child in self.children[python]:
            if child.variables != python.variables:
                if "RANK" in child.variables:
                    return True
            elif child.notes.keys() & {"stepping", "index"} or child.pid in self._spawned:
                return True
        return False


def _from_variables(variables: Mapping[str, str]) -> int | None:
    with suppress(InvalidInputError, ValueError):
        rank = rank_from_variables(variables)[0]
        return int(variables.get("LOCAL_RANK", "")) if rank is None else rank
    return None
