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
from trimtab_core.growth.holder import Holder

_MAX_SOURCE_BYTES = 2**18
_MAX_FILES_PARSED = 5
_ADDING = ("append", "appendleft", "extend", "insert", "add", "update", "setdefault")
_EMPTYING = ("clear", "pop", "popleft", "popitem", "remove", "discard")
_Function = ast.FunctionDef | ast.AsyncFunctionDef
# A node, behind the name of the function that it is in.
_Placed = tuple[str, ast.AST]


@dataclass
class Uses:
    # The function, file and line.
    addition: tuple[str, str, int] = ("", "", 0)
    is_looked_up: bool = False
    is_emptied: bool = False


def uses_of(holder: Holder) -> Uses:
    """It goes by the holder's name. If several functions add to it, none is named."""
    return _uses_of(holder.name.rpartition(".")[2], tuple(holder.files))


@functools.lru_cache(maxsize=32)
def _uses_of(name: str, files: tuple[str, ...]) -> Uses:
    uses, additions = Uses(), dict[tuple[str, str], int]()
    for file, nodes in itertools.islice(_files_with(name, files), _MAX_FILES_PARSED):
        parameters = _parameters_given(name, nodes)
        # In `kept[key].append(item)` the subscript is part of the addition.
        added_to = {_target_of_addition(node) for _, node in nodes}
        looped_over = set()
        for function, node in nodes:
            names = (name, *(each for taker, each in parameters if taker == function))
            if _name(_target_of_addition(node)) in names:
                additions.setdefault((function, file), getattr(node, "lineno", 0))
            if _name(_looped_over(node)) in names:
                looped_over.add((function, file))
            uses.is_looked_up |= node not in added_to and _name(_looked_up(node)) in names
            uses.is_emptied |= _name(_emptied(node)) in names
        # A data set that keeps what it yields, to yield it again, is a cache too.
        uses.is_looked_up |= bool(looped_over & additions.keys())
        uses.is_emptied |= _is_made_anew(name, nodes)
    if len(additions) == 1:
        (((function, file), line),) = additions.items()
        uses.addition = function, file, line
    return uses


def _files_with(name: str, files: Sequence[str]) -> Iterator[tuple[str, list[_Placed]]]:
    for file in files:
        with suppress(InvalidInputError, SyntaxError, ValueError, RecursionError, MemoryError):
            source = read_bytes(Path(file), "source", _MAX_SOURCE_BYTES, "it is passed over")
            if name.encode() in source:
                # The job's own Python has already warned of whatever is amiss in its source.
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore")
                    tree = ast.parse(source)
                yield file, list(_nodes(tree, "<module>"))


def _nodes(node: ast.AST, function: str) -> Iterator[_Placed]:
    for child in ast.iter_child_nodes(node):
        yield function, child
        yield from _nodes(child, child.name if isinstance(child, _Function) else function)


def _parameters_given(name: str, nodes: Sequence[_Placed]) -> set[tuple[str, str]]:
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


def _name(node: ast.AST | None) -> str:
    """The last name in an expression such as `self.seen[key]` or `seen.setdefault(key, [])`."""
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(value=inner) | ast.Call(func=ast.Attribute(inner, "setdefault")):
            return _name(inner)
    return ""


def _target_of_addition(node: ast.AST) -> ast.AST | None:
    match node:
        case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _ADDING:
            return target
        case ast.Subscript(value=target, ctx=ast.Store()) | ast.AugAssign(target=target):
            return target
    return None


def _looked_up(node: ast.AST) -> ast.AST | None:
    match node:
        case ast.Subscript(slice=ast.Constant() | ast.UnaryOp() | ast.Slice()):
            return None
        case (
            ast.Subscript(value=target, ctx=ast.Load())
            | ast.Call(func=ast.Attribute(value=target, attr="get"))
            | ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[target])
        ):
            return target
    return None


def _looped_over(node: ast.AST) -> ast.AST | None:
    match node:
        case ast.For(iter=target) | ast.YieldFrom(value=target):
            return target
    return None


def _emptied(node: ast.AST) -> ast.AST | None:
    match node:
        case ast.Call(func=ast.Attribute(value=target, attr=method)) if method in _EMPTYING:
            return target
        case ast.Subscript(value=target, ctx=ast.Del()):
            return target
    return None


def _is_made_anew(name: str, nodes: Sequence[_Placed]) -> bool:
    """Whether the name is given a new container more than once, as at the start of each epoch."""
    loops = (node for _, node in nodes if isinstance(node, ast.For | ast.While))
    repeated = {each for loop in loops for each in ast.walk(loop)}
    called_again = {_name(each.func) for each in repeated if isinstance(each, ast.Call)}
    extended = {node.target for _, node in nodes if isinstance(node, ast.AugAssign)}
    again = [
        node in repeated or function in called_again
        for function, node in nodes
        if isinstance(node, ast.Name | ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and _name(node) == name
        and node not in extended
    ]
    return len(again) > 1 or any(again)
