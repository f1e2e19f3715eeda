"""Whether a verdict is right, and the figures over many."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

Json = dict[str, Any]


def functions(finding: Json) -> list[str]:
    return [frame["function"] for frame in finding.get("where") or []]


def score(expected: Json, diagnosis: Json) -> Json:
    """A run that failed, or has no diagnosis, is wrong even if it was healthy."""
    findings = diagnosis.get("findings") or []
    if expected["status"]:
        return {"right": False, "said": f"the run ended with status {expected['status']}"}
    if "unreadable" in diagnosis:
        return {"right": False, "said": f"no diagnosis: {diagnosis['unreadable']}"}
    if expected["kind"] == "healthy":
        allowed = {"host_contention"} if expected["host"]["slowed"] else set()
        wrong = [each for each in findings if each["cause"] not in allowed]
        said = _describe((wrong or findings)[0]) if findings else "nothing"
        return {"right": not wrong, "said": said, "excused": bool(findings) and not wrong}
    if not findings:
        return {"right": False, "said": "nothing"}
    first = findings[0]
    is_cause_right = first["cause"] == expected["cause"]
    is_named = expected["function"] in functions(first) if expected["function"] else is_cause_right
    return {
        "right": is_named and _has_right_ranks(expected, sorted(first.get("ranks") or [])),
        "right_cause": is_cause_right,
        "said": _describe(first),
    }


def _has_right_ranks(expected: Json, ranks: list[int]) -> bool:
    if expected["world"] == 1:
        return True
    if expected["rank"] is None:
        return ranks in ([], list(range(expected["world"])))
    return ranks == [expected["rank"]]


def _describe(finding: Json) -> str:
    where = " < ".join(functions(finding)[:3])
    return f"{finding['cause']} {where or '-'} {finding.get('ranks') or []}"


def _tally(runs: Sequence[Json]) -> Json:
    ours = [run["trimtab"] for run in runs if "trimtab" in run]
    beside = [run for run in runs if "traceml" in run]
    sizes = [run["size"] for run in runs if run["size"] is not None]
    return {
        "runs": len(runs),
        "sizes": [min(sizes), max(sizes)] if sizes else None,
        "right": sum(each["right"] for each in ours) if ours else None,
        "right_cause": sum(each.get("right_cause", False) for each in ours),
        "excused": sum(each.get("excused", False) for each in ours),
        "traceml": {
            "runs": len(beside),
            "right": sum(run["traceml"]["right"] for run in beside),
            "named": sum(run["traceml"]["named"] for run in beside),
            "trimtab_right": sum(run.get("trimtab", {}).get("right", False) for run in beside),
        },
    }


def summarise(runs: Sequence[Json]) -> Json:
    faulty = [run for run in runs if run["kind"] != "healthy"]
    kinds = defaultdict(list)
    for run in faulty:
        kinds[run["kind"]].append(run)
    return {
        "faulty": _tally(faulty),
        "healthy": _tally([run for run in runs if run["kind"] == "healthy"]),
        "by_kind": {kind: _tally(group) for kind, group in kinds.items()},
        "runs": list(runs),
    }


def line(run: Json) -> str:
    size = "" if run["size"] is None else f"{run['size']:+.0%}"
    text = f"{run['name']:<32}{run['seconds']:>4.0f} s{size:>7}"
    for tool in ("trimtab", "traceml"):
        if tool in run:
            text += f"  {tool}: {'right' if run[tool]['right'] else 'WRONG'} ({run[tool]['said']})"
    return text


def show(result: Json) -> None:
    totals = [("all faulty", result["faulty"]), ("healthy", result["healthy"])]
    has_peer = any(row["traceml"]["runs"] for _, row in totals)
    heading = f"\n{'kind':<20}{'runs':>5}{'measured size':>15}{'right':>7}"
    print(heading + ("  TraceML: right category  names the function" if has_peer else ""))
    for name, row in [*result["by_kind"].items(), *totals]:
        sizes = "{:.0%} to {:.0%}".format(*row["sizes"]) if row["sizes"] else "-"
        text = f"{name:<20}{row['runs']:>5}{sizes:>15}"
        text += f"{'-' if row['right'] is None else row['right']:>7}"
        if (peer := row["traceml"])["runs"]:
            text += f"{peer['right']:>20} of {peer['runs']}{peer['named']:>20}"
        print(text)
    if excused := result["healthy"]["excused"]:
        print(f"\nHealthy runs told of a host that had really slowed: {excused}.")
    for name, row in totals:
        if row["right"] is not None and (peer := row["traceml"])["runs"]:
            print(f"Of TraceML's {peer['runs']} runs ({name}), Trimtab: {peer['trimtab_right']}.")
