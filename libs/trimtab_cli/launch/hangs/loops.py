"""Reads from the source what kind of loop a line is in, since a stack alone cannot tell a loop that
works from one that only waits. The source never leaves the launcher."""

import ast
import functools
import warnings
from dataclasses import dataclass
from pathlib import Path

_MAX_SOURCE_BYTES = 2**20
_CLOCKS = frozenset({"time", "monotonic", "perf_counter", "process_time", "now"})
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_EXITS = (ast.Break, ast.Return, ast.Raise)


@dataclass(frozen=True)
class Loop:
    line: int
    # Its body does no work, so all of its lines count as one.
    is_idle: bool
    # It runs over a collection, or until a set time.
    is_bounded: bool
    # Its test is a constant, and nothing in it leaves it.
    is_endless: bool


@functools.lru_cache(maxsize=1024)
def loop_at(file: str, line: int) -> Loop | None:
    """The innermost loop around the line, within the line's function."""
    found: ast.For | ast.While | None = None
    node = _parsed(file)
    while node is not None:
        if isinstance(node, (ast.For, ast.While, *_SCOPES)):
            found = None if isinstance(node, _SCOPES) else node
        node = next((each for each in _blocks(node) if _holds(each, line)), None)
    if found is None:
        return None
    if isinstance(found, ast.For):
        is_idle = _calls(found.iter) == {"range"} and all(map(_is_idle, found.body))
        return Loop(found.lineno, is_idle, is_bounded=True, is_endless=False)
    is_bounded = bool(_calls(found.test) & _CLOCKS)
    first, *rest = found.body
    is_one_sum = not rest and isinstance(first, (ast.Assign, ast.AugAssign)) and not _calls(first)
    is_idle = all(map(_is_idle, found.body)) or (is_one_sum and not is_bounded)
    has_exit = any(isinstance(each, _EXITS) for each in ast.walk(found))
    is_endless = isinstance(found.test, ast.Constant) and not has_exit
    return Loop(found.lineno, is_idle, is_bounded, is_endless)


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


def _holds(node: ast.stmt | ast.ExceptHandler, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _is_idle(statement: ast.stmt) -> bool:
    match statement:
        case ast.If(body=body, orelse=otherwise):
            return all(map(_is_idle, [*body, *otherwise]))
        case ast.AugAssign(value=ast.Constant()) | ast.Pass() | ast.Continue():
            return True
        case ast.Expr(value=ast.Call() as call):
            return _name(call) == "sleep"
    return isinstance(statement, _EXITS)


def _calls(node: ast.AST) -> set[str]:
    return {_name(each) for each in ast.walk(node) if isinstance(each, ast.Call)}


def _name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")
