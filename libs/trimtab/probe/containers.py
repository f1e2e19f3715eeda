"""Finds the list, dict, set or deque in the user's code that is gaining memory.

Where memory is allocated says little, since a step allocates and frees far more than it leaks.
What keeps it is the thing to mend. A census runs none of the user's code, keeps none of the user's
objects, and looks at a bounded number of them.
"""

import itertools
import sys
import sysconfig
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from trimtab.probe.frames import OUR_FOLDERS
from trimtab.probe.threads import frames_from
from trimtab_core.growth.holder import Holder

_CONTAINERS = (list, dict, set, deque, tuple)
_ATOMS = (bool, bytes, float, int, str, type(None))
_MAX_OBJECTS = 3000
_MAX_DETOURS = 2
_MAX_FRAMES = 100
_MAX_FILES = 300
# A container is searched for others only if it is this small, and this many items show its size.
_FEW_ITEMS = 32
_SAMPLED_ITEMS = 8
_ITEM_DEPTH = 3
_MAX_NAME = 200
_ACCOUNTS_FOR = 0.3
# `inspect.CO_OPTIMIZED`: any other frame's locals are a module's or a class's own.
_OF_A_FUNCTION = 1
_USERS_OF_LOCALS = {"locals", "vars", "exec", "f_locals"}
_NOT_THE_USERS = (sysconfig.get_path("stdlib") + "/", *OUR_FOLDERS)


class _Size(NamedTuple):
    bytes: float = 0
    has_graph: bool = False
    on_gpu: bool = False


class _Container(NamedTuple):
    name: str
    kind: str
    items: int
    item: _Size
    is_bounded: bool


class _Lead(NamedTuple):
    """An object that is yet to be looked at."""

    value: Any
    # What the user's code calls it. An object within a library's has no name.
    name: str = ""
    # How many objects of libraries lie between it and the last of the user's.
    detours: int = 0


def of_callers() -> list[_Lead]:
    """The variables of this thread's running functions. No other thread's can be read safely."""
    leads: list[_Lead] = []
    # A debugger or a profiler uses the same copy of a frame's variables as we would.
    if sys.gettrace() is None and sys.getprofile() is None:
        for frame in reversed(frames_from(sys._getframe(1), _MAX_FRAMES)):
            file = frame.f_code.co_filename
            variables = {} if file.startswith(OUR_FOLDERS) else _locals(frame)
            leads += (
                _named(variables) if _is_users(file) else _within_library(variables.values(), 0)
            )
    return leads


def of_worker() -> list[_Lead]:
    """The data set that this process serves."""
    data = sys.modules.get("torch.utils.data")
    worker = data.get_worker_info() if data else None
    return [_Lead(worker.dataset)] if worker else []


class Census:
    """The containers that `roots` and the user's modules can reach, by their ids."""

    def __init__(self, roots: Sequence[_Lead]) -> None:
        self._containers: dict[int, _Container] = {}
        modules = [_attributes(each) for each in list(sys.modules.values())]
        modules = [each for each in modules if _is_users(each.get("__file__"))]
        self._files = list(dict.fromkeys(each["__file__"] for each in modules))[:_MAX_FILES]
        self._modules = {each.get("__name__") for each in modules}
        self._search([*roots, *(lead for each in modules for lead in _named(each))])

    def _search(self, leads: Iterable[_Lead]) -> None:
        """Goes breadth first, and through libraries' objects only when the user's have run out."""
        named, unnamed = deque[_Lead](), deque[_Lead]()
        seen: set[int] = set()
        while len(seen) < _MAX_OBJECTS:
            for lead in leads:
                if type(lead.value) not in _ATOMS:
                    (named if lead.name else unnamed).append(lead)
            if not (named or unnamed):
                return
            lead = (named or unnamed).popleft()
            leads = () if id(lead.value) in seen else self._visit(lead)
            seen.add(id(lead.value))

    def holder_of(self, risen_bytes: int, earlier: "Census") -> Holder | None:
        """The container whose new items account for a rise in memory since an earlier census."""
        added = {
            key: now.items - before.items
            for key, now in self._containers.items()
            if (before := earlier._containers.get(key)) and before.name == now.name
        }
        grown = [(self._containers[key], count) for key, count in added.items() if count > 0]
        found, count = max(grown, key=lambda each: each[0].item.bytes * each[1], default=(None, 0))
        if found is None or found.item.bytes * count < _ACCOUNTS_FOR * risen_bytes:
            # A graph's size cannot be read.
            found = next((each for each, _ in grown if each.item.has_graph), None)
        if found is None:
            return None
        name, kind, items, item, is_bounded = found
        name = name[:_MAX_NAME].encode(errors="replace").decode()
        return Holder(name, kind, items, item.has_graph, item.on_gpu, is_bounded, self._files)

    def _visit(self, lead: _Lead) -> Iterable[_Lead]:
        """Notes a container that has a name. Returns the objects to which this one leads."""
        value, name, detours = lead
        if kind := _kind_of(value):
            items, newest = kind.__len__(value), _newest(value, kind, _FEW_ITEMS)
            if name and items and kind is not tuple:
                sizes = [_size(each, _ITEM_DEPTH) for each in newest[:_SAMPLED_ITEMS]]
                is_bounded = kind is deque and value.maxlen is not None
                item = _total(sizes, 1 / len(sizes))
                found = _Container(name, kind.__name__, items, item, is_bounded)
                self._containers[id(value)] = found
            return [_Lead(each, name, detours) for each in newest if items <= _FEW_ITEMS]
        if type(value) is FunctionType:
            return _named(_kept_by(value)) if _is_users(value.__code__.co_filename) else ()
        owner = value if issubclass(type(value), type) else type(value)
        if owner.__module__ in self._modules:
            return _named(_attributes(value), f"{owner.__name__}.")
        if detours >= _MAX_DETOURS or issubclass(type(value), ModuleType | type):
            return ()
        # A library's object, such as a trainer or a loader, may lead to one of the user's.
        return _within_library(_attributes(value).values(), detours + 1)


def _named(variables: Mapping[str, Any], prefix: str = "") -> list[_Lead]:
    pairs = list(variables.items())
    return [_Lead(value, prefix + name) for name, value in pairs if not name.startswith("__")]


def _within_library(values: Iterable[Any], detours: int) -> list[_Lead]:
    return [_Lead(each, "", detours) for each in list(values)]


def _kept_by(function: FunctionType) -> dict[str, Any]:
    """What a function keeps between calls: its closure, and its arguments' defaults."""
    code = function.__code__
    arguments = reversed(code.co_varnames[: code.co_argcount])
    kept = dict(zip(arguments, reversed(function.__defaults__ or ()), strict=False))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            kept[name] = cell.cell_contents
    return kept


def _is_users(file: object) -> bool:
    if not isinstance(file, str) or not file.endswith(".py"):
        return False
    return not (file.startswith(_NOT_THE_USERS) or "-packages/" in file)


def _locals(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame has one copy of its variables, which `locals()` also returns.

    So a function that may use that copy is left alone. Any other's is emptied again, since it
    would keep the objects alive.
    """
    code = frame.f_code
    if not code.co_flags & _OF_A_FUNCTION or _USERS_OF_LOCALS.intersection(code.co_names):
        return {}
    view = frame.f_locals
    copy = dict(view)
    if type(view) is dict:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            view.pop(name, None)
    return copy


def _attributes(value: Any) -> Mapping[str, Any]:
    """Goes round any `__getattr__`, which would be the user's code or a lazy module's import."""
    base = type if issubclass(type(value), type) else object
    try:
        found: Mapping[str, Any] = base.__getattribute__(value, "__dict__")
    except (AttributeError, TypeError):
        return {}
    return found


def _kind_of(value: Any) -> Any:
    return next((kind for kind in _CONTAINERS if issubclass(type(value), kind)), None)


def _newest(container: Any, kind: Any, count: int) -> list[Any]:
    items: Iterator[Any]
    if kind is dict:
        items = reversed(dict.values(container))
    else:
        items = kind.__iter__(container) if kind in (set, tuple) else kind.__reversed__(container)
    return list(itertools.islice(items, count))


def _size(value: Any, depth: int) -> _Size:
    kind = type(value)
    library = str(kind.__module__).partition(".")[0]
    if kind.__name__ == "Tensor" and library == "torch":
        size = value.numel() * value.element_size()
        return _Size(size, value.requires_grad and not value.is_leaf, value.is_cuda)
    if (library, kind.__name__) in (("numpy", "ndarray"), ("jaxlib", "ArrayImpl")):
        return _Size(value.nbytes)
    if kind in (bytes, bytearray, str, int, float):
        return _Size(sys.getsizeof(value))
    if not depth:
        return _Size()
    if (container := _kind_of(value)) is None:
        container, value = list, list(_attributes(value).values())
    items, sampled = container.__len__(value), _newest(value, container, _SAMPLED_ITEMS)
    return _total([_size(each, depth - 1) for each in sampled], items / max(1, len(sampled)))


def _total(sizes: Collection[_Size], factor: float) -> _Size:
    return _Size(
        factor * sum(each.bytes for each in sizes),
        any(each.has_graph for each in sizes),
        any(each.on_gpu for each in sizes),
    )
