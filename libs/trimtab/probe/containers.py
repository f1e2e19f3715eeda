"""Finds the list, dict, set or deque in the user's code that is gaining memory.

Where memory is allocated says little, since a step allocates and frees far more than it leaks.
What keeps it is the thing to mend. A census runs none of the user's code, keeps none of the user's
objects, and looks at a bounded number of them.
"""

import itertools
import sys
import sysconfig
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import FrameType, ModuleType
from typing import Any, NamedTuple

from trimtab.probe.frames import OUR_FOLDERS
from trimtab.probe.threads import frames_from, top_frames
from trimtab_core.growth.holder import Holder

_CONTAINERS = (list, dict, set, deque)
_MAX_OBJECTS = 5000
_MAX_DEPTH = 5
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


class Census:
    """The containers that the user's modules and the running functions can reach, by their ids."""

    def __init__(self, thread: int) -> None:
        self._containers: dict[int, _Container] = {}
        frames = frames_from(top_frames().get(thread), _MAX_FRAMES)
        frames = [each for each in frames if _is_users(each.f_code.co_filename)]
        modules = [_attributes(each) for each in list(sys.modules.values())]
        modules = [each for each in modules if _is_users(each.get("__file__"))]
        self._files = list(dict.fromkeys(each["__file__"] for each in modules))[:_MAX_FILES]
        self._modules = {each.get("__name__") for each in modules}
        roots = [*map(_locals, reversed(frames)), *modules]
        waiting = deque((name, value, 0) for each in roots for name, value in list(each.items()))
        seen: set[int] = set()
        while waiting and len(seen) < _MAX_OBJECTS:
            name, value, depth = waiting.popleft()
            if id(value) not in seen and not name.startswith("__"):
                seen.add(id(value))
                within = self._visit(name, value)
                waiting += ((*each, depth + 1) for each in within if depth < _MAX_DEPTH)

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

    def _visit(self, name: str, value: Any) -> Iterable[tuple[str, Any]]:
        """Notes a container. Returns what is to be searched next, with a name for each."""
        if kind := _kind_of(value):
            items = kind.__len__(value)
            newest = _newest(value, kind, _FEW_ITEMS)
            if items:
                sizes = [_size(each, _ITEM_DEPTH) for each in newest[:_SAMPLED_ITEMS]]
                item = _total(sizes, 1 / len(sizes))
                is_bounded = kind is deque and value.maxlen is not None
                self._containers[id(value)] = _Container(
                    name, kind.__name__, items, item, is_bounded
                )
            return ((name, each) for each in newest if items <= _FEW_ITEMS)
        owner = value if issubclass(type(value), type) else type(value)
        if owner.__module__ in self._modules:
            attributes = list(_attributes(value).items())
            return ((f"{owner.__name__}.{key}", v) for key, v in attributes if key[:2] != "__")
        # A library's object, such as a trainer or a loader, may lead to one of the user's.
        if issubclass(type(value), ModuleType | type):
            return ()
        return [
            (name, each)
            for attribute in list(_attributes(value).values())
            for each in _few(attribute)
            if type(each).__module__ in self._modules
        ]


def _is_users(file: object) -> bool:
    if not isinstance(file, str) or not file.endswith(".py"):
        return False
    return not (file.startswith(_NOT_THE_USERS) or "-packages/" in file)


def _locals(frame: FrameType) -> dict[str, Any]:
    """Before Python 3.13 a frame keeps the copy that it makes, and so its objects, alive."""
    if not frame.f_code.co_flags & _OF_A_FUNCTION or frame.f_trace is not None:
        return {}
    view = frame.f_locals
    copy = dict(view)
    # With more references than the frame's, ours and this call's, the job has `locals()` too.
    if type(view) is dict and sys.getrefcount(view) <= 3:
        view.clear()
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
        items = set.__iter__(container) if kind is set else kind.__reversed__(container)
    return list(itertools.islice(items, count))


def _few(value: Any) -> Collection[Any]:
    return value[:_FEW_ITEMS] if type(value) is list else [value]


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
    if container := _kind_of(value):
        items, sampled = container.__len__(value), _newest(value, container, _SAMPLED_ITEMS)
    else:
        parts = value if kind is tuple else list(_attributes(value).values())
        items, sampled = len(parts), list(parts[:_SAMPLED_ITEMS])
    return _total([_size(each, depth - 1) for each in sampled], items / max(1, len(sampled)))


def _total(sizes: Collection[_Size], factor: float) -> _Size:
    return _Size(
        factor * sum(each.bytes for each in sizes),
        any(each.has_graph for each in sizes),
        any(each.on_gpu for each in sizes),
    )
