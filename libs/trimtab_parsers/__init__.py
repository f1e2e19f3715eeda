"""Turns a benchmark's log into numbers.

    parser = find_parser("sysbench")   # refuses a bad name, so call it when a manifest arrives
    result = parser(log)               # bytes as captured, or text
    result.key, result.value           # CPE's performanceKey and performanceValue
    result.invalid                     # why its tool rejects the run, which then must not win
    result.text()                      # CPE's parseResult

A parser keeps no state and may be called from any thread. It blocks, for a time that grows with
the log, so a service calls it through `asyncio.to_thread`. It raises only `NoResultError`.

Start at `registry`, which lists the parsers of `tools/` and `custom`. Metrics are read from any
program's output in three steps: `prints` finds names and values, `amounts` reads a value, and
`pairs` decides which print counts.
"""

from trimtab_parsers.registry import Parser, UnknownParserError, find_parser
from trimtab_parsers.result import Labelled, NoResultError, Result, Value

__all__ = [
    "Labelled",
    "NoResultError",
    "Parser",
    "Result",
    "UnknownParserError",
    "Value",
    "find_parser",
]
