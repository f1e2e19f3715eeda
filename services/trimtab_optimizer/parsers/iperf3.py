"""iperf3's summary, as text or JSON."""

import re

from trimtab_optimizer.parsers.result import NoResultError, Result
from trimtab_optimizer.parsers.text import NUMBER, json_reports, lines, scaled

_KEY = "receiver_avg_Mbits_ps"
_ROW = re.compile(
    rf"\[ ?(?P<stream>SUM|\d+)\](?:\[[\w-]+\])? [\d.]++-[\d.]++ sec "
    rf"(?P<total>{NUMBER}) (?P<total_unit>[KMGT]?Bytes) "
    rf"(?P<rate>{NUMBER}) (?P<unit>[KMGT]?(?:bits|Bytes))/sec"
)
# iperf3 counts bits in thousands and bytes in 1024s.
_MEGABITS = {
    f"{prefix}{unit}": bits * base**power / 1e6
    for unit, bits, base in (("bits", 1, 1000), ("Bytes", 8, 1024))
    for power, prefix in enumerate(("", "K", "M", "G", "T"))
}


def iperf3(text: str) -> Result:
    rows = _last_rows(text)
    values: dict[str, float] = {}
    for side, row in rows.items():
        values[f"{side}_total_{row['total_unit']}"] = float(row["total"])
        values[f"{side}_avg_{row['unit']}_ps"] = float(row["rate"])
    if receiver := rows.get("receiver"):
        rate = scaled(float(receiver["rate"]), _MEGABITS[receiver["unit"]])
    else:
        values = _from_json(text)
        rate = values.get(_KEY, 0)
    # An interrupted client prints a receiver's row of zeros.
    if not rate:
        raise NoResultError(
            "the log has no iperf3 `receiver` row with a rate above zero; did the test finish?"
        )
    return Result(_KEY, rate, values)


def _last_rows(text: str) -> dict[str, re.Match[str]]:
    """Each side's last row, which with several streams is their `[SUM]`."""
    rows = {}
    quoting_server = False
    for line in lines(text):
        if line.endswith(("Server output:", "iperf Done.")):
            quoting_server = line.endswith("Server output:")
        side = line.rpartition(" ")[2]
        if side in ("sender", "receiver") and not quoting_server and (row := _ROW.search(line)):
            rows[side] = row
    return rows


def _from_json(text: str) -> dict[str, float]:
    values = {}
    for report in json_reports(text):
        for side, path in (("sender", "end.sum_sent"), ("receiver", "end.sum_received")):
            if f"{path}.bits_per_second" in report and f"{path}.bytes" in report:
                values[f"{side}_total_MBytes"] = report[f"{path}.bytes"] / 2**20
                values[f"{side}_avg_Mbits_ps"] = report[f"{path}.bits_per_second"] / 1e6
    return values
