"""Reads the state that a data set's code can reach, to tell whether workers may each have a copy.

It follows the attributes, globals and closures that the user's loading code names. A library's
objects are searched for the user's objects, generators and handles, but their own fields are left
out, since those are full of harmless memos.
"""

import functools
import io
import logging
import sys
import types
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from trimtab.settings.hooks import is_users_file

_ENTRY_POINTS = ("__getitem__", "__getitems__", "__iter__", "__next__", "__call__", "forward")
_PLAIN = (type(None), bool, int, float, complex, str, bytes)
_CONTAINERS = (list, tuple, set, frozenset, deque)
# Objects of these libraries are mere holders of the user's values.
_HOLDERS = ("types", "argparse")
_HANDLES = ("socket", "sqlite3", "h5py", "lmdb", "psycopg", "psycopg2", "pymongo", "redis", "queue")
_ON_THE_GPU = "a tensor on the GPU"
_MAX_OBJECTS = 20_000
_MAX_CHILDREN = 64
# The items of a container, and the bytes of an array, that are compared: briefly, and thoroughly.
_ITEMS = (1000, 200_000)
_BYTES = (2**16, 2**28)


class DataState:
    """Two of these have equal `values` if nothing that the code can reach changed in between."""

    def __init__(self, *roots: object, thorough: bool = False) -> None:
        self.values: dict[str, object] = {}
        # The states of random generators, apart from the global ones that PyTorch seeds in workers.
        self.generators: dict[str, object] = {}
        # What no worker can share with its parent, as a phrase.
        self.unshareable = ""
        # Every name and text that the user's reachable code mentions.
        self.names = set(_ENTRY_POINTS)
        self._thorough = thorough
        self._seen: dict[int, object] = {}
        self._queue = deque((type(each).__name__, each, False) for each in roots)
        self._unnamed: list[tuple[str, str, object]] = []
        while self._queue and len(self._seen) < _MAX_OBJECTS:
            self._visit(*self._queue.popleft())
            if not self._queue:
                self._take_up_named()
        if "cuda" in self.names:
            self.unshareable = "a use of CUDA"
        elif "lseek" in self.names:
            self.unshareable = "an open file"

    @property
    def uses_gpu(self) -> bool:
        return "cuda" in self.names or self.unshareable.startswith(_ON_THE_GPU)

    def changed_since(self, earlier: "DataState") -> str:
        """The name of something that has changed, or nothing."""
        paths = {**earlier.values, **self.values}
        return next((p for p in paths if self.values.get(p) != earlier.values.get(p)), "")

    def _take_up_named(self) -> None:
        named = [each for each in self._unnamed if each[1] in self.names]
        self._unnamed = [each for each in self._unnamed if each[1] not in self.names]
        self._queue += ((f"{path}.{name}", value, True) for path, name, value in named)

    def _visit(self, path: str, value: Any, is_users: bool) -> None:
        if isinstance(value, _PLAIN):
            if is_users and value is not None:
                self.values[path] = value if value == value else "nan"
            return
        if id(value) in self._seen or isinstance(value, logging.Logger):
            return
        self._seen[id(value)] = value
        if (state := _state_of_generator(value)) is not None:
            self.generators[path] = state
        elif hazard := _hazard(value):
            self.unshareable = self.unshareable or f"{hazard} ({path})"
        elif (content := self._content(value)) is not None:
            self.values |= {path: content} if is_users else {}
            self._queue += ((f"{path}[{key}]", item, is_users) for key, item in _items(value))
        else:
            self._visit_object(path, value, is_users)

    def _content(self, value: Any) -> object:
        """Stands for what a container or an array holds. None for any other object."""
        if isinstance(value, (dict, *_CONTAINERS)):
            items = value.values() if isinstance(value, dict) else value
            rest = islice(items, _MAX_CHILDREN, _ITEMS[self._thorough])
            return len(value), hash(tuple(map(id, rest)))
        if _is_a(value, "torch", "Tensor"):
            return value.shape, id(value), 0 if value.is_inference() else value._version
        if type(value) is getattr(sys.modules.get("numpy"), "ndarray", None):
            is_read = value.nbytes <= _BYTES[self._thorough] and value.flags.c_contiguous
            return value.shape, zlib.crc32(value.view("B")) if is_read and _is_raw(value) else 0
        return None

    def _visit_object(self, path: str, value: Any, is_users: bool) -> None:
        if isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, (types.MethodType, staticmethod, classmethod)):
            owner = getattr(value, "__self__", None)
            self._queue += [(path, value.__func__, True), (type(owner).__name__, owner, False)]
        elif isinstance(value, property):
            self._queue.append((path, value.fget, True))
        elif isinstance(value, functools.partial):
            self._queue.append((path, (value.func, value.args, value.keywords), is_users))
        elif isinstance(value, functools._lru_cache_wrapper):
            self.values[f"the cache of {path}"] = value.cache_info().currsize if is_users else 0
            self._queue.append((path, value.__wrapped__, is_users))
        elif isinstance(value, (type, types.ModuleType)):
            for each in filter(_is_the_users, getattr(value, "__mro__", [value])):
                owner = f"class {each.__name__}" if isinstance(each, type) else each.__name__
                self._unnamed += ((owner, name, item) for name, item in vars(each).items())
        elif _is_the_users(type(value)) or type(value).__module__ in _HOLDERS:
            self._queue.append((path, type(value), True))
            self._visit_attributes(path, value)
        else:
            self._queue += ((f"{path}.{n}", v, False) for n, v in _attributes(value).items())

    def _visit_attributes(self, path: str, value: Any) -> None:
        # The code of a library's base class may use any attribute, such as a module's layers.
        bases = (each.__module__ for each in type(value).__mro__ if not _is_the_users(each))
        known = ("builtins", "typing", "abc", "torch.utils.data", "lightning", "pytorch_l")
        has_library_code = any(not each.startswith((*known, *_HOLDERS)) for each in bases)
        is_a_wrapper = not any(name in _own_names(type(value)) for name in _ENTRY_POINTS)
        follows_all = has_library_code or (is_a_wrapper and hasattr(value, "__getitem__"))
        for name, item in _attributes(value).items():
            if follows_all:
                self._queue.append((f"{path}.{name}", item, not name.startswith("_")))
            else:
                self._unnamed.append((path, name, item))

    def _visit_function(self, function: types.FunctionType) -> None:
        if wrapped := vars(function).get("__wrapped__"):
            self._queue.append((function.__name__, wrapped, True))
        if not is_users_file(function.__code__.co_filename):
            return
        codes = [function.__code__]
        for code in codes:
            codes += (each for each in code.co_consts if isinstance(each, types.CodeType))
            self.names.update(code.co_names, (c for c in code.co_consts if isinstance(c, str)))
            found = function.__globals__
            self._queue += ((name, found[name], True) for name in code.co_names if name in found)
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        self._queue += ((n, c.cell_contents, True) for n, c in cells if c != types.CellType())
        self._queue.append((f"{function.__name__}'s defaults", function.__defaults__, True))


def _is_the_users(owner: Any) -> bool:
    name = owner.__name__ if isinstance(owner, types.ModuleType) else owner.__module__
    file = getattr(sys.modules.get(name), "__file__", None)
    return name in ("__main__", "__mp_main__") or (file is not None and is_users_file(file))


def _own_names(kind: type) -> set[str]:
    return {name for each in filter(_is_the_users, kind.__mro__) for name in vars(each)}


def _is_a(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_raw(array: Any) -> bool:
    return bool(array.ndim and array.size and not array.dtype.hasobject)


def _attributes(value: Any) -> Mapping[str, object]:
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        slots = getattr(type(value), "__slots__", ()) if _is_the_users(type(value)) else ()
        return {name: getattr(value, name, None) for name in slots}


def _items(value: Any) -> Iterator[tuple[object, object]]:
    if isinstance(value, dict):
        return islice(dict.items(value), _MAX_CHILDREN)
    return enumerate(islice(value, _MAX_CHILDREN) if isinstance(value, _CONTAINERS) else ())


def _state_of_generator(value: Any) -> object:
    if _is_a(value, "random", "SystemRandom"):
        return 0
    if _is_a(value, "random", "Random"):
        return 0 if value is sys.modules["random"]._inst else hash(value.getstate())
    if _is_a(value, "numpy.random", "Generator"):
        return repr(value.bit_generator.state)
    if _is_a(value, "numpy.random", "RandomState"):
        return repr(value.get_state())
    if _is_a(value, "torch", "Generator"):
        is_global = value is sys.modules["torch"].default_generator
        return 0 if is_global else bytes(value.get_state().tolist())
    return None


def _hazard(value: Any) -> str:
    is_module = isinstance(value, types.ModuleType)
    library = (value.__name__ if is_module else str(type(value).__module__)).partition(".")[0]
    if library in ("jax", "jaxlib"):
        return "a use of JAX"
    if isinstance(value, io.IOBase):
        is_shared = not (value.closed or isinstance(value, (io.BytesIO, io.StringIO)))
        return "an open file" if is_shared and value not in (sys.stdout, sys.stderr) else ""
    if library in _HANDLES and not is_module:
        return "an open handle"
    if isinstance(value, Iterator) and not _is_the_users(type(value)):
        return "an iterator that keeps its place"
    if _is_a(value, "torch", "Tensor") and value.device.type != "cpu":
        return _ON_THE_GPU
    return ""
