"""Learns from a compiled function's first two calls which arguments are state and which batch."""

import math
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Any

_MAX_BATCH_LEAVES = 32
# A carried state with fewer elements than this is a counter or a running sum.
_MIN_STATE_ELEMENTS = 32

_Shape = tuple[int, ...]


@dataclass
class _Argument:
    """What a function's first two calls showed of one of its arguments."""

    place: int | str
    # One for each leaf, and empty for a scalar or what is no array.
    leaf_shapes: list[_Shape]
    shapes: Counter[_Shape]
    # Its leaves are few, and all have the same length.
    is_batch_shaped: bool
    is_floating: bool
    # Those of its shapes that the function returns, if that is most of them.
    returned: Counter[_Shape] = field(default_factory=Counter)
    # Until the second call, these two are assumed.
    is_carried: bool = True
    changes: bool = True

    @property
    def is_state(self) -> bool:
        """Parameters come back updated or as gradients. A batch may also come back, transformed."""
        return bool(self.returned) and (self.is_carried or not self.is_batch_shaped)


class Function:
    """All compiled functions that have the same code, since some scripts compile in every step."""

    def __init__(self, trees: Any, is_awaited: bool) -> None:
        self._trees = trees
        # The script has made it, and has yet to call it.
        self.is_awaited = is_awaited
        self.calls = 0
        self.arguments: list[_Argument] = []
        self.elements = 0
        self.state_elements = 0
        self.returns_scalars = False
        # The loop's count of calls at this function's first and latest.
        self.first_call = self.latest_call = 0
        # The step of its latest call, how often and since when it has been called in that step.
        self.latest_step = -2
        self.calls_in_step = 0
        self.first_call_in_step = 0.0
        self.is_in_every_step = False
        # These three depend on the step function, and `compare` sets them.
        self.takes_parameters = self.only_passes_state = False
        # Each argument's place, and which of its leaves count where not all do.
        self._batch: list[tuple[int | str, list[int] | None]] = []
        self._output_path: list[Callable[[Any], Any]] | None = None
        # Weak references to the first call's leaves, until the second call.
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []

    @property
    def trains(self) -> bool:
        return self.state_elements >= _MIN_STATE_ELEMENTS

    @property
    def weight(self) -> tuple[bool, int]:
        return (True, self.state_elements) if self.trains else (False, self.elements)

    def study_inputs(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        inputs, outputs = _living(self._inputs), _living(self._outputs)
        earlier = {argument.place: argument for argument in self.arguments}
        self.arguments, self._inputs, self._outputs = [], [], []
        values: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        for place, value in values:
            leaves = self._arrays(value)
            leaf_shapes = [tuple(getattr(x, "shape", ())) for x in self._trees.tree_leaves(value)]
            shapes = Counter(filter(None, leaf_shapes))
            if not shapes:
                continue
            is_batch_shaped = len(leaves) <= _MAX_BATCH_LEAVES and len({s[0] for s in shapes}) == 1
            is_floating = any("float" in str(dtype) for dtype in {leaf.dtype for leaf in leaves})
            argument = _Argument(place, leaf_shapes, shapes, is_batch_shaped, is_floating)
            if first := earlier.get(place):
                argument.returned = first.returned
                argument.is_carried = any(id(leaf) in outputs for leaf in leaves)
                argument.changes = any(id(leaf) not in inputs for leaf in leaves)
            else:
                self._inputs += _references(leaves)
            self.arguments.append(argument)
        self._add_up()

    def study_outputs(self, result: Any) -> None:
        leaves = self._arrays(result)
        self._outputs = _references(leaves)
        unmatched = Counter(tuple(leaf.shape) for leaf in leaves if leaf.shape)
        self.returns_scalars = not unmatched
        for argument in self.arguments:
            returned = argument.shapes & unmatched
            if argument.is_floating and 2 * returned.total() > argument.shapes.total():
                argument.returned = returned
                unmatched -= returned
        self._add_up()
        self._output_path = self._path_to_smallest(result)

    def compare(self, leader: "Function") -> None:
        """Tell the batch from the parameters, whose shapes are those of the leader's state."""
        state = {shape for each in leader.arguments if each.is_state for shape in each.returned}
        holders = [
            each
            for each in self.arguments
            if 2 * sum(each.shapes[shape] for shape in state) > each.shapes.total()
            # The leader's batch may have the very shape of a parameter.
            and (each.is_state or self is not leader or not each.is_batch_shaped)
        ]
        batches = [
            each
            for each in self.arguments
            if each.is_batch_shaped and not each.is_state and each not in holders
        ]
        # A benchmark passes the same batch each time, and it comes after the parameters.
        batches = [each for each in batches if each.changes] or batches[-2 if self.trains else -1 :]
        self._batch = [(each.place, None) for each in batches]
        if not batches:
            # Equinox, for one, packs the parameters and the batch into a single argument.
            for each in holders:
                rest = [
                    i for i, shape in enumerate(each.leaf_shapes) if shape and shape not in state
                ]
                self._batch += [(each.place, rest)] if rest else []
        self.takes_parameters = bool(holders)
        # Under Flax NNX, every function returns the model that it was given.
        self.only_passes_state = (
            bool(self._batch)
            and 2 * self.state_elements < leader.state_elements
            and all(each.returned.keys() <= state for each in self.arguments if each.is_state)
        )

    def work(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
        total = 0
        for place, chosen in self._batch:
            if isinstance(place, str):
                value = kwargs.get(place)
            else:
                value = args[place] if place < len(args) else None
            leaves = self._trees.tree_leaves(value)
            if chosen is not None:
                leaves = [leaves[index] for index in chosen if index < len(leaves)]
            for leaf in leaves:
                total += math.prod(getattr(leaf, "shape", (0,)))
        return total

    def one_output(self, result: Any) -> Any:
        if self._output_path is not None:
            with suppress(LookupError, AttributeError, TypeError):
                output = result
                for follow in self._output_path:
                    output = follow(output)
                return output
        return next(reversed(self._trees.tree_leaves(result)), None)

    def _add_up(self) -> None:
        self.elements = sum(_elements(each.shapes) for each in self.arguments)
        self.state_elements = sum(
            _elements(each.returned) for each in self.arguments if each.is_state
        )

    def _arrays(self, tree: Any) -> list[Any]:
        leaves = self._trees.tree_leaves(tree)
        return [leaf for leaf in leaves if hasattr(leaf, "shape") and hasattr(leaf, "dtype")]

    def _path_to_smallest(self, result: Any) -> list[Callable[[Any], Any]] | None:
        """Following a path costs far less than flattening a large tree after every call."""
        found = [
            (math.prod(leaf.shape), path)
            for path, leaf in self._trees.tree_flatten_with_path(result)[0]
            if hasattr(leaf, "is_ready")
            and not any(isinstance(key, self._trees.FlattenedIndexKey) for key in path)
        ]
        if not found:
            return None
        # The last of the smallest is usually the loss, and the first a counter.
        _, path = min(reversed(found), key=itemgetter(0))
        return [
            attrgetter(key.name)
            if hasattr(key, "name")
            else itemgetter(key.idx if hasattr(key, "idx") else getattr(key, "key", key))
            for key in path
        ]


def _elements(shapes: Counter[_Shape]) -> int:
    return sum(math.prod(shape) * count for shape, count in shapes.items())


def _references(leaves: list[Any]) -> list[Any]:
    references = []
    for leaf in leaves:
        with suppress(TypeError):
            references.append(weakref.ref(leaf))
    return references


def _living(references: list[Any]) -> set[int]:
    return {id(leaf) for reference in references if (leaf := reference()) is not None}
