"""Finds a parser by its name."""

import difflib
from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib.metadata import entry_points

from trimtab_core.errors import InvalidInputError
from trimtab_parsers import custom
from trimtab_parsers.custom import Reader
from trimtab_parsers.rejections import rejection
from trimtab_parsers.result import NoResultError, Result, checked
from trimtab_parsers.text import clean
from trimtab_parsers.tools import fio, hpc, iperf3, models, sysbench, system

ENTRY_POINT_GROUP = "trimtab.parsers"

BUILT_IN: dict[str, Reader] = {
    "codait": models.codait,
    "coremark": system.coremark,
    "default": system.default,
    "fio": fio.fio,
    "fmtrain": models.fmtrain,
    "fmwork": models.fmwork,
    "gloo": hpc.gloo,
    "gromacs": hpc.gromacs,
    "iperf3": iperf3.iperf3,
    "linpack": hpc.linpack,
    "megatron": models.megatron,
    "mlperf": models.mlperf,
    "osu": hpc.osu,
    "stress": system.stress,
    "sysbench": sysbench.sysbench,
    "time": system.time,
    "tpcc": system.tpcc,
}
_SPELLED_OUT: dict[str, Callable[[str], Reader]] = {
    "regex": custom.regex,
    "pairs": custom.pairs,
    "jsonl": custom.jsonl,
}


class UnknownParserError(InvalidInputError):
    """No parser has that name. CPE's HTTP routes answer this with `ParserKeyNotFound`."""


@dataclass(frozen=True)
class Parser:
    # The name up to its colon: `sysbench`, or `regex` whatever the pattern.
    kind: str
    _read: Reader

    def __call__(self, log: bytes | str) -> Result:
        """The log's result, with finite numbers only. Raises `NoResultError` if it has none."""
        text = clean(log)
        invalid = rejection(text)
        try:
            result = self._read(text)
            return checked(replace(result, invalid=invalid or result.invalid))
        except NoResultError as error:
            reason = invalid or (error if text.strip() else "the log is empty")
            raise NoResultError(f"{self.kind}: {reason}") from error.__cause__


def find_parser(name: str, field: str = "parser") -> Parser:
    """Raises `InvalidInputError`, naming `field`, unless the name stands for a usable parser."""
    if name in BUILT_IN:
        return Parser(name, BUILT_IN[name])
    kind, _, argument = name.partition(":")
    if kind in _SPELLED_OUT:
        try:
            return Parser(kind, _SPELLED_OUT[kind](argument))
        except InvalidInputError as error:
            raise InvalidInputError(f"{field}: {error}") from None
    installed = entry_points(group=ENTRY_POINT_GROUP)
    for entry in installed.select(name=name):
        try:
            return Parser(name, _guarded(entry.load()))
        except (Exception, SystemExit) as error:
            raise InvalidInputError(
                f"{field}: cannot load {name} from {entry.value}: {error!r}; repair its package"
            ) from error
    names = sorted({*BUILT_IN, *installed.names})
    close = difflib.get_close_matches(name[:80].lower(), names, n=1)
    raise UnknownParserError(
        f"{field}: there is no parser {name[:80]!r}"
        + (f" (did you mean {close[0]}?)" if close else "")
        + f"; use regex:PATTERN, pairs:KEY, jsonl:KEY or one of {', '.join(names)}"
    )


def _guarded(plugin: Reader) -> Reader:
    """Whatever goes wrong in another package's parser fails one run, and nothing else."""

    def read(text: str) -> Result:
        try:
            result = plugin(text)
            if not isinstance(result, Result):
                raise NoResultError(f"it returned {type(result).__name__}, not a Result")
            return checked(result)
        except NoResultError:
            raise
        except (Exception, SystemExit) as error:
            raise NoResultError(f"it failed with {error!r}") from error

    return read
