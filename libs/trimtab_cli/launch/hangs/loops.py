"""Reads from the source what kind of loop a line is in, since a stack alone cannot tell a loop that
works from one that only waits. The source never leaves the launcher."""

import ast
import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

_MAX_SOURCE_BYTES = 2**20
_CLOCKS = frozenset({"time", "monotonic", "perf_counter", "process_time", "now"})
_COUNTERS = frozenset({"range", "count", "int"})
_LOGGERS = frozenset({"print", "debug", "info", "warning", "error", "log"})
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_EXITS = (ast.Break, ast.Return, ast.Raise)


@dataclass(frozen=True)
class Loop:
    line: int
    # Its body does no work, so all of its lines count as one.
    is_idle: bool = False
    # Its body works in one statement at most.
    is_tight: bool = False
    # It runs over a collection, or until a set time.
    is_bounded: bool = False
    # Its test is a constant, and nothing in it leaves it.
    is_endless: bool = False
    # Each turn works on another item of a collection.
    takes_items: bool = False


@functools.lru_cache(maxsize=1024)
def loop_at(file: str, line: int) -> Loop | None:
    """The innermost loop around the line, within the line's function."""
    found: ast.For | ast.While | None = None
    node = innermost = _parsed(file)
    while node is not None:
        if isinstance(node, (ast.For, ast.While, *_SCOPES)):
            found = None if isinstance(node, _SCOPES) else node
        innermost, node = node, next((each for each in _blocks(node) if _holds(each, line)), None)
    if innermost is not None and (comprehension := _comprehension(innermost, line)):
        return comprehension
    if found is None:
        return None
    return _for(found) if isinstance(found, ast.For) else _while(found)


def _for(loop: ast.For) -> Loop:
    work = [each for each in loop.body if not _is_idle(each)]
    takes_items = _takes_items(loop, work)
    is_idle, is_tight = not (work or takes_items), _is_tight(work)
    return Loop(loop.lineno, is_idle, is_tight, is_bounded=True, takes_items=takes_items)


def _while(loop: ast.While) -> Loop:
    is_bounded = bool(_calls(loop.test) & _CLOCKS)
    has_exit = any(isinstance(each, _EXITS) for each in ast.walk(loop))
    is_endless = isinstance(loop.test, ast.Constant) and not has_exit
    # A loop that waits for a condition may say so. In any other, to report may be the work.
    harmless = frozenset() if is_bounded or is_endless else _LOGGERS
    work = [each for each in loop.body if not _is_idle(each, harmless)]
    first, *rest = loop.body
    is_one_sum = not rest and isinstance(first, (ast.Assign, ast.AugAssign)) and not _calls(first)
    is_idle = not work or (is_one_sum and not is_bounded)
    return Loop(loop.lineno, is_idle, _is_tight(work), is_bounded, is_endless)


def _comprehension(statement: ast.AST, line: int) -> Loop | None:
    for node in () if _blocks(statement) else ast.walk(statement):
        if isinstance(node, _COMPREHENSIONS) and _holds(node, line):
            work = [node.key, node.value] if isinstance(node, ast.DictComp) else [node.elt]
            takes_items = any(_takes_items(each, work) for each in node.generators)
            return Loop(node.lineno, is_tight=True, is_bounded=True, takes_items=takes_items)
    return None


def _is_tight(work: Sequence[ast.stmt]) -> bool:
    return len(work) <= 1 and not any(map(_blocks, work))


def _takes_items(loop: ast.For | ast.comprehension, work: Sequence[ast.AST]) -> bool:
    """A count is no item, unless the work uses it."""
    is_counting = bool(_calls(loop.iter)) and _calls(loop.iter) <= _COUNTERS
    return not is_counting or any(_names(loop.target) & _names(each) for each in work)


@functools.lru_cache(maxsize=16)
def _parsed(file: str) -> ast.AST | None:
    path = Path(file)
    try:
        if not path.is_file() or path.stat().st_size > _MAX_SOURCE_BYTES:
            return None
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(path.read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None


def _blocks(node: ast.AST) -> list[ast.stmt | ast.ExceptHandler]:
    children = ast.iter_child_nodes(node)
    return [each for each in children if isinstance(each, (ast.stmt, ast.ExceptHandler))]


def _holds(node: ast.stmt | ast.expr | ast.ExceptHandler, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _is_idle(statement: ast.stmt, harmless: frozenset[str] = frozenset()) -> bool:
    match statement:
        case ast.If(body=body, orelse=otherwise):
            return all(_is_idle(each, harmless) for each in [*body, *otherwise])
        case ast.AugAssign(value=ast.Constant()) | ast.Pass() | ast.Continue():
            return True
        case ast.Expr(value=ast.Call() as call):
            return _name(call) in {"sleep", *harmless}
    return isinstance(statement, _EXITS)


def _calls(node: ast.AST) -> set[str]:
    return {_name(each) for each in ast.walk(node) if isinstance(each, ast.Call)}


def _names(node: ast.AST) -> set[str]:
    return {each.id for each in ast.walk(node) if isinstance(each, ast.Name)}


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")
