"""Reads in the user's source what adds to a container, looks things up in it, or empties it."""

import ast
import functools
import itertools
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from trimtab_core.errors import InvalidInputError
from trimtab_core.files import read_bytes

_MAX_SOURCE_BYTES = 2**18
_MAX_FILES_PARSED = 5
_ADDING = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault")
_EMPTYING = ("clear", "pop", "popleft", "popitem", "remove", "discard")
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class Uses:
    # The function, file and line.
    addition: tuple[str, str, int] = ("", "", 0)
    is_looked_up: bool = False
    is_emptied: bool = False


@functools.lru_cache(maxsize=32)
def uses_of(name: str, files: tuple[str, ...]) -> Uses:
    """`name` is a variable's or an attribute's. If several functions add to it, none is named."""
    uses, additions = Uses(), dict[tuple[str, str], int]()
    for file, nodes in itertools.islice(_files_with(name, files), _MAX_FILES_PARSED):
        parameters = _parameters_given(name, nodes)
        for function, node in nodes:
            names = (name, *(each for taker, each in parameters if taker == function))
            if _adds(node, names):
                additions.setdefault((function, file), getattr(node, "lineno", 0))
            uses.is_looked_up |= _looks_up(node, names)
            uses.is_emptied |= _empties(node, names)
    if len(additions) == 1:
        (((function, file), line),) = additions.items()
        uses.addition = function, file, line
    return uses


def _files_with(name: str, files: Sequence[str]) -> Iterator[tuple[str, list[tuple[str, ast.AST]]]]:
    for file in files:
        with suppress(InvalidInputError, SyntaxError, ValueError, RecursionError):
            source = read_bytes(Path(file), "source", _MAX_SOURCE_BYTES, "it is passed over")
            if name.encode() in source:
                # The job's own Python has already warned of whatever is amiss in its source.
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    tree = ast.parse(source)
                yield file, list(_nodes(tree, "<module>"))


def _nodes(node: ast.AST, function: str) -> Iterator[tuple[str, ast.AST]]:
    """Every node, with the name of the function that it is in."""
    for child in ast.iter_child_nodes(node):
        yield function, child
        yield from _nodes(child, child.name if isinstance(child, _Function) else function)


def _parameters_given(name: str, nodes: Sequence[tuple[str, ast.AST]]) -> set[tuple[str, str]]:
    """The functions that are handed the container, each with its own name for it."""
    defined = {node.name: node for _, node in nodes if isinstance(node, _Function)}
    found = set()
    for _, call in nodes:
        if isinstance(call, ast.Call) and (taker := defined.get(_name(call.func))):
            positional = [each.arg for each in taker.args.args if each.arg not in ("self", "cls")]
            given = [*zip(positional, call.args, strict=False)]
            given += [(each.arg or "", each.value) for each in call.keywords]
            found |= {(taker.name, each) for each, value in given if _name(value) == name}
    return found


def _name(node: ast.AST) -> str:
    """The last name in an expression such as `self.seen[key]` or `seen.setdefault(key, [])`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(value=inner) | ast.Call(func=ast.Attribute(inner, "setdefault")):
            return _name(inner)
    return ""


def _adds(node: ast.AST, names: Sequence[str]) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(value=target, attr=method)):
            return method in _ADDING and _name(target) in names
        case ast.Subscript(value=target, ctx=ast.Store()) | ast.AugAssign(target=target):
            return _name(target) in names
    return False


def _looks_up(node: ast.AST, names: Sequence[str]) -> bool:
    match node:
        case ast.Subscript(slice=ast.Constant() | ast.UnaryOp() | ast.Slice()):
            return False
        case (
            ast.Subscript(value=target, ctx=ast.Load())
            | ast.Call(func=ast.Attribute(value=target, attr="get"))
            | ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[target])
        ):
            return _name(target) in names
    return False


def _empties(node: ast.AST, names: Sequence[str]) -> bool:
    match node:
        case ast.Call(func=ast.Attribute(value=target, attr=method)):
            return method in _EMPTYING and _name(target) in names
        case ast.Subscript(value=target, ctx=ast.Del()):
            return _name(target) in names
    return False
