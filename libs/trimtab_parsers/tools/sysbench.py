"""sysbench's reports. One log may hold several tests."""

import re

from trimtab_parsers.result import NoResultError, Result
from trimtab_parsers.text import NUMBER, lines

# <key> stands for the number to keep under that key. "transfered" is CPE's spelling.
_ROWS = [
    re.compile(re.sub(r"<(\w+)>", lambda key: f"(?P<{key[1]}>{NUMBER})", row))
    for row in (
        r"events per second: ?<cpu_eps>",
        r"reads/s: ?<read_ops>",
        r"writes/s: ?<write_ops>",
        r"fsyncs/s: ?<fsync_ops>",
        r"read, MiB/s: ?<read_throughput>",
        r"written, MiB/s: ?<written_throughput>",
        r"read: IOPS=<read_ops> <read_throughput> MiB/s",
        r"write: IOPS=<write_ops> <written_throughput> MiB/s",
        r"fsync: IOPS=<fsync_ops>",
        r"(?:Total operations|Operations performed): \d+ \( ?<total_operations_per_sec> ",
        r"[\d.]+ Mi?B transferred \( ?<transfered_mib_per_sec> Mi?B/sec\)",
        r"transactions: \d+ \( ?<transactions_per_sec> per sec",
        r"queries: \d+ \( ?<queries_per_sec> per sec",
        r"(?:total time|time elapsed): <seconds>s",
        r"total number of events: <events>",
    )
]
_PERFORMANCE_KEYS = (
    "transfered_mib_per_sec",
    "written_throughput",
    "read_throughput",
    "cpu_eps",
    "transactions_per_sec",
    "total_operations_per_sec",
    "write_ops",
    "read_ops",
    "events_per_sec",
)


def sysbench(text: str) -> Result:
    values: dict[str, float] = {}
    invalid = ""
    for line in lines(text):
        if line.startswith("FATAL: "):
            invalid = invalid or f"sysbench failed: {line}"
        for row in _ROWS:
            if match := row.match(line):
                values |= {key: float(found) for key, found in match.groupdict().items()}
                break
    seconds, events = values.pop("seconds", 0), values.pop("events", 0)
    if not values and seconds:
        values["events_per_sec"] = events / seconds
    for key in _PERFORMANCE_KEYS:
        # A test that only reads still prints a write rate, of zero.
        if values.get(key):
            return Result(key, values[key], values, invalid)
    raise NoResultError("the log has no sysbench report with a rate above zero; did `run` finish?")
