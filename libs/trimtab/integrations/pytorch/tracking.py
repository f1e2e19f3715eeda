"""What the loop remembers of a script's modules, optimizers and loaders."""

import functools
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any, Generic, TypeVar

import torch

_T = TypeVar("_T")

# An optimizer or a module takes the lead once it has run this often without the leader doing so.
_TURNS_TO_TAKE_THE_LEAD = 3
# A module belongs to the step once it has run in this many steps in a row before the present one.
_STEPS_TO_BE_ROUTINE = 2
# A long list of inputs is sampled, so that measuring a batch takes a bounded time.
_MAX_INPUTS = 16


class Notes(Generic[_T]):
    """What we know of PyTorch's objects. It is kept off them, since they get pickled."""

    def __init__(self) -> None:
        # Keyed by identity, because a module may define equality and have no hash.
        self._notes: dict[int, tuple[_T, object]] = {}

    def get(self, subject: object) -> _T | None:
        entry = self._notes.get(id(subject))
        return None if entry is None else entry[0]

    def put(self, subject: object, note: _T) -> _T:
        # The callback is a C function, so dynamo meets no frame when the subject is collected.
        forget = functools.partial(self._notes.pop, id(subject))
        with suppress(TypeError):
            self._notes[id(subject)] = note, weakref.ref(subject, forget)
        return note


class Lead:
    """Chooses the one of several optimizers or modules whose turns are counted as steps."""

    def __init__(self) -> None:
        self._leader: Callable[[], object] = lambda: None
        self._turns: dict[int, int] = {}

    def is_held_by(self, candidate: object) -> bool:
        leader = self._leader()
        if leader is not None and leader is not candidate:
            turns = self._turns[id(candidate)] = self._turns.get(id(candidate), 0) + 1
            if turns < _TURNS_TO_TAKE_THE_LEAD:
                return False
        self._leader = weakref.ref(candidate)
        self._turns.clear()
        return True


class Model:
    """A module with parameters that the script has called."""

    def __init__(self, parameters: list[Any]) -> None:
        self.size = sum(map(_size_of_parameter, parameters))
        self.is_sharded = any(map(_is_sharded, parameters))
        # Its `training` flag when it was last trained, or None if it never was.
        self.trained_mode: bool | None = None
        # By `training` flag: the first and last step of its present streak of passive passes.
        self._streaks: dict[bool, tuple[int, int]] = {}

    def is_routine(self, mode: bool, steps: int) -> bool:
        """Note a pass that trains nothing, and say whether every step has such a pass."""
        first, last = self._streaks.get(mode, (steps, steps))
        if last < steps - 1:
            first = steps
        self._streaks[mode] = first, steps
        return steps - first >= min(steps, _STEPS_TO_BE_ROUTINE)


class Loader:
    """What a DataLoader's batches have been used for."""

    def __init__(self, *, has_training_data: bool = False) -> None:
        self.trains = self.evaluates = False
        # Some scripts make a new loader over the same dataset for each epoch.
        self.has_training_data = has_training_data
        self.dataset: Callable[[], object] = lambda: None


def _size_of_parameter(parameter: Any) -> int:
    if torch.nn.parameter.is_lazy(parameter):
        return 0
    # DeepSpeed's ZeRO-3 empties a parameter and keeps its size beside it.
    return int(getattr(parameter, "ds_numel", 0) or parameter.numel())


def _is_sharded(parameter: Any) -> bool:
    marks = ("_fsdp_flattened", "_is_flat_param", "ds_numel")
    return type(parameter).__name__ == "DTensor" or any(hasattr(parameter, m) for m in marks)


def largest_tensor(value: Any, depth: int) -> int:
    if isinstance(value, torch.Tensor):
        return int(value.numel())
    if isinstance(value, (dict, Mapping)):
        value = value.values()
    elif not isinstance(value, (tuple, list)):
        return 0
    largest = 0
    for item in islice(value, _MAX_INPUTS if depth else 0):
        largest = max(largest, largest_tensor(item, depth - 1))
    return largest
