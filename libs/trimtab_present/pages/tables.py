"""Searching, sorting and paging of rows that are already at hand."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from trimtab_experiments.states import State
from trimtab_present.pages.render import Query
from trimtab_present.wording import pairs
from trimtab_protos.trimtab.optimizer.v1 import Trial
from trimtab_search.space import magnitude

_Row = TypeVar("_Row")

_PAGE_ROWS = 25
_MOST_ROWS = 1000


@dataclass(frozen=True)
class Rows(Generic[_Row]):
    shown: Sequence[_Row]
    skipped: int
    total: int
    size: int


def page_of(rows: Iterable[_Row], query: Query, text_of: Callable[[_Row], str]) -> Rows[_Row]:
    """The rows that hold every word of `q`, from `skip` on; `rows=all` asks for a long page."""
    words = query.get("q", "").casefold().split()
    found = [row for row in rows if all(word in text_of(row).casefold() for word in words)]
    size = _MOST_ROWS if query.get("rows") == "all" else _PAGE_ROWS
    skip = query.get("skip", "")
    skipped = int(skip) if skip.isdecimal() and len(skip) < 10 and int(skip) < len(found) else 0
    return Rows(found[skipped : skipped + size], skipped, len(found), size)


def trial_rows(trials: Sequence[Trial], query: Query) -> Rows[Trial]:
    """`sort` is `number`, `state`, `seconds`, `param:NAME` or `metric:NAME`; `-` reverses it."""
    if not (order := query.get("sort")):
        return page_of(trials, query, _text_of)
    column, _, name = order.removeprefix("-").partition(":")

    def key(trial: Trial) -> Any:
        match column:
            case "metric":
                return trial.metrics.get(name) if trial.state == State.SUCCEEDED else None
            case "param" if name in trial.values:
                amount = magnitude(trial.values[name])
                return amount is None, amount or 0, trial.values[name]
            case "seconds":
                return sum(run.seconds for run in trial.runs) if trial.runs else None
            case "state":
                return trial.state, trial.reason, trial.broken_limits
        return None if column == "param" else trial.number

    # Trials without a value come last, whichever way the rest go.
    known = sorted((t for t in trials if key(t) is not None), key=key, reverse=order[:1] == "-")
    return page_of([*known, *(t for t in trials if key(t) is None)], query, _text_of)


def _text_of(trial: Trial) -> str:
    build = trial.benchmark.build if trial.benchmark else ""
    return " ".join([trial.state, trial.reason, trial.message, build, pairs(trial.values)])
