"""iperf3's summary, as text or JSON. With `--bidir`, the result is both directions together."""

import re
from dataclasses import dataclass, field

from trimtab_parsers.result import NoResultError, Result
from trimtab_parsers.text import NUMBER, json_leaves, json_numbers, json_objects, lines, scaled

_KEY = "receiver_avg_Mbits_ps"
_ROW = re.compile(
    rf"\[ ?(?P<stream>SUM|\d+)\](?:\[(?P<role>[TR]X)-[CS]\])? [\d.]++-[\d.]++ sec "
    rf"(?P<total>{NUMBER}) (?P<total_unit>[KMGT]?Bytes) "
    rf"(?P<rate>{NUMBER}) (?P<unit>[KMGT]?(?:bits|Bytes))/sec"
)
# iperf3 counts bits in thousands and bytes in 1024s.
_MEGABITS = {
    f"{prefix}{unit}": bits * base**power / 1e6
    for unit, bits, base in (("bits", 1, 1000), ("Bytes", 8, 1024))
    for power, prefix in enumerate(("", "K", "M", "G", "T"))
}


@dataclass
class _Direction:
    values: dict[str, float] = field(default_factory=dict)
    received_megabits: float = 0


def iperf3(text: str) -> Result:
    directions, error = _from_text(text)
    if not directions:
        directions, error = _from_json(text, error)
    rates = {name: each.received_megabits for name, each in directions.items()}
    invalid = error and f"iperf3 failed: {error}"
    # An interrupted client prints a receiver's row of zeros.
    if not (rates and all(rates.values())):
        raise NoResultError(
            invalid
            or "the log has no iperf3 `receiver` row with a rate above zero for each direction; "
            "did the test finish, and is this the client's log?"
        )
    if len(directions) == 1:
        (only,) = directions.values()
        return Result(_KEY, only.received_megabits, only.values, invalid)
    values = {_KEY: scaled(sum(rates.values()), 1)}
    for name, each in directions.items():
        values |= {f"{name}_{key}": value for key, value in each.values.items()}
        values[f"{name}_{_KEY}"] = rates[name]
    return Result(_KEY, values[_KEY], values, invalid, ["both directions are added up"])


def _from_text(text: str) -> tuple[dict[str, _Direction], str]:
    """The last test. Each side's last row counts, which with several streams is their `[SUM]`."""
    rows: dict[tuple[str, str], re.Match[str]] = {}
    quoting_server, error = False, ""
    for line in lines(text):
        if line.endswith(("Server output:", "iperf Done.")):
            quoting_server = line.endswith("Server output:")
        side = line.rpartition(" ")[2]
        if "Connecting to host " in line:
            rows, quoting_server, error = {}, False, ""
        elif "iperf3: error - " in line and "unable to connect" not in line:
            error = line.partition("iperf3: error - ")[2]
        elif side in ("sender", "receiver") and not quoting_server and (row := _ROW.search(line)):
            rows[(row["role"] or "").lower(), side] = row
    directions: dict[str, _Direction] = {}
    for (role, side), row in rows.items():
        direction = directions.setdefault(role, _Direction())
        direction.values[f"{side}_total_{row['total_unit']}"] = float(row["total"])
        direction.values[f"{side}_avg_{row['unit']}_ps"] = float(row["rate"])
        if side == "receiver":
            direction.received_megabits = scaled(float(row["rate"]), _MEGABITS[row["unit"]])
    return directions, error


def _from_json(text: str, error: str) -> tuple[dict[str, _Direction], str]:
    """`--json` prints one object, and `--json-stream` one for each of its members."""
    end: object = {}
    for found in json_objects(text):
        if isinstance(found, dict):
            report = {str(found["event"]): found.get("data")} if "event" in found else found
            if isinstance(report.get("start"), dict):
                end, error = {}, ""
            end = report["end"] if isinstance(report.get("end"), dict) else end
            if isinstance(report.get("error"), str) and ("event" in found or "start" in found):
                error = str(report["error"])
    directions, sums = {}, json_numbers(end)
    for name, suffix in (("tx", ""), ("rx", "_bidir_reverse")):
        values = {}
        for side, path in (("sender", f"sum_sent{suffix}"), ("receiver", f"sum_received{suffix}")):
            if f"{path}.bits_per_second" in sums and f"{path}.bytes" in sums:
                values[f"{side}_total_MBytes"] = sums[f"{path}.bytes"] / 2**20
                values[f"{side}_avg_Mbits_ps"] = sums[f"{path}.bits_per_second"] / 1e6
        if values:
            directions[name] = _Direction(values, values.get(_KEY, 0))
    # In older versions the sums of both directions have one name, and only the streams show two.
    ways = {leaf for path, leaf in json_leaves(end).items() if path.endswith(".sender.sender")}
    if len(ways) > len(directions) > 0:
        raise NoResultError("this JSON has no sum for each direction of --bidir; leave --json out")
    return directions, error
