"""A simulated week of 100,000 runs: how near `fleet` comes to the simulation's own ledger, which
hosts it names, and how long it takes beside a request for which no run counts."""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

from tests.support.stack import Stack
from tests.support.waiting import wait_for
from tests.support.week import BAD_HOSTS, errors_of, ledger_of, plan_week
from tests.support.week_stored import store_week
from trimtab import Client
from trimtab_cli.output import note

_GROUPINGS = ("namespace", "job", "host", "cause")
_MOST_ERROR, _MOST_SECONDS = 0.02, 1.0
_ROUNDS = 5


def _seconds(client: Client, **request: Any) -> list[float]:
    times = []
    for _ in range(_ROUNDS):
        began = time.perf_counter()
        client.fleet(**request)
        times.append(time.perf_counter() - began)
    return times


def measure(home: Path, count: int, seed: int) -> dict[str, Any]:
    """A home that holds a week already is measured again without being filled."""
    planned = home / "week.json"
    is_new = not planned.exists()
    plan = [seed, count, time.time()] if is_new else json.loads(planned.read_text())
    runs = plan_week(*plan)
    with Stack(home) as stack:
        if is_new:
            note(f"storing {len(runs):,} runs")
            with stack.without("metrics-collector"):
                store_week(stack, runs)
            planned.write_text(json.dumps(plan))
        with stack.client() as client:
            note("waiting for the collector to count them")
            wait_for(lambda: not client.fleet(by="cause").notes, seconds=3600)
            reports = {by: client.fleet(by=by) for by in _GROUPINGS}
            seconds = {by: _seconds(client, by=by) for by in _GROUPINGS}
            baseline = statistics.median(_seconds(client, since_seconds=1))
            ledger = ledger_of(runs, reports["cause"].since.timestamp())
            errors = {by: max(errors_of(reports[by], ledger[by]).values()) for by in _GROUPINGS}
            note(f"worst errors {errors}, seconds {seconds}; waiting for the hosts to be judged")
            wait_for(lambda: len(client.fleet(since_seconds=1).suspect_hosts) > 1, seconds=300)
            hosts = {each.host for each in client.fleet(since_seconds=1).suspect_hosts}
    groupings = {
        by: {
            "rows": len(reports[by].rows),
            "worst_error": errors[by],
            "median_seconds": statistics.median(seconds[by]),
            "most_seconds": max(seconds[by]),
            "ratio": statistics.median(seconds[by]) / baseline,
        }
        for by in _GROUPINGS
    }
    is_near = max(errors.values()) < _MOST_ERROR
    is_quick = all(each["median_seconds"] < _MOST_SECONDS for each in groupings.values())
    return {
        "runs": len(runs),
        "baseline_seconds": baseline,
        "groupings": groupings,
        "suspect_hosts": sorted(hosts),
        "passed": is_near and is_quick and hosts == BAD_HOSTS,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--home", type=Path, help="Keep the week here, or measure the one here.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        result = measure(options.home or Path(folder), options.runs, options.seed)
    print(json.dumps(result, indent=2))
    raise SystemExit(not result["passed"])


if __name__ == "__main__":
    main()
