"""Reports with several rows, reports that reject their run, and further forms."""

import json

import pytest

from tests.parsers.samples import SAMPLES
from tests.parsers.test_custom import trimtab_parse
from trimtab_parsers import find_parser


def fio_job(group, iops, latency=10):
    return (
        f"j: (groupid={group}, jobs=1): err= 0: pid=1\n  read: IOPS={iops}, BW=1MiB/s\n"
        f"     lat (usec): min={latency}, max={latency}, avg={latency}, stdev=0\n"
    )


def test_fio_adds_up_the_last_group_of_its_last_report():
    earlier = fio_job(0, 5) + "Run status group 0 (all jobs):\n"
    result = find_parser("fio")(earlier + fio_job(0, 7) + fio_job(1, 300) + fio_job(1, 100, 50))
    assert result.value == 400
    assert result.values["group0_iops_avg"] == 7
    assert result.values["bw_kib_per_sec_avg"] == 2048
    assert [result.values[f"lat_usec_{each}"] for each in ("min", "avg", "max")] == [10, 20, 50]
    assert len(result.notes) == 2


def event(name, data):
    return json.dumps({"event": name, "data": data}) + "\n"


STREAM = event("start", {}) + event(
    "end",
    {
        "sum_received": {"bytes": 1, "bits_per_second": 3e6},
        "sum_received_bidir_reverse": {"bytes": 1, "bits_per_second": 4e6},
    },
)
GNU_TIME = (
    "\tUser time (seconds): 1.50\n\tSystem time (seconds): 0.25\n"
    "\tElapsed (wall clock) time (h:mm:ss or m:ss): 1:00:02\n"
)
ITERATION = " iteration 1/ 9 | elapsed time per iteration (ms): 250.0 |"


@pytest.mark.parametrize(
    ("name", "log", "value"),
    [
        ("iperf3", STREAM, 7),
        ("time", GNU_TIME, 3_602_000),
        ("megatron", ITERATION, 250),
        ("megatron", f"{ITERATION} throughput per GPU (TFLOP/s/GPU): 99.5 |", 99.5),
        ("linpack", "T/V N NB P Q Time Gflops\nW 9 1 1 1 2 5.0\nW 9 2 1 1 1 8.0\nW 9 3 1 1 2 6", 8),
        ("mlperf", "Result is : INVALID\n" + SAMPLES["mlperf"][0] + "Result is : VALID", 55.5),
        ("jsonl:a", '{"a": 1}\n{x.py:1} {"a": 2}{"a": "3 ms"} done', 0.003),
        ("jsonl:a.b", '{"a": {"b": 1}}\nresult: {\n  "a": {\n    "b": 2\n  }\n}', 2),
        (r"regex:took (.+)", "took 1,250 ms", 1.25),
    ],
    ids=lambda text: str(text)[:12],
)
def test_valid_reports(name, log, value):
    result = find_parser(name)(log)
    assert (result.value, result.invalid) == (value, "")


@pytest.mark.parametrize("tag", [" 3: ", "[default0]:", "[rank1]: ", "[0] "])
@pytest.mark.parametrize("name", [name for name in SAMPLES if not name.startswith("regex")])
def test_a_launchers_tags_change_nothing(name, tag):
    log, _, value = SAMPLES[name]
    assert find_parser(name)("".join(tag + line for line in log.splitlines(True))).value == value


@pytest.mark.parametrize(
    ("name", "rejection", "reason"),
    [
        ("linpack", "||Ax-b||_oo/(eps*N)=  1.2e+05 ...... FAILED", "residual"),
        ("linpack", "  10 tests completed and failed residual checks,", "residual"),
        ("coremark", "ERROR! Must execute for at least 10 secs for a valid result!", "10 secs"),
        ("coremark", "Errors detected", "found errors"),
        ("mlperf", "Result is : INVALID\n  Min queries satisfied : NO", "INVALID; Min queries"),
        ("osu", "2097152 9.5 8.0 Fail", "validation failed at size 2097152"),
        ("stress", "stress-ng: fail:  [8] vm: detected 3 bit errors", "bit errors"),
        ("stress", "stress-ng: info:  [7] metrics untrustworthy: 1", "untrustworthy"),
        ("stress", "stress-ng: info:  [7] unsuccessful run completed in 2.00s", "unsuccessful"),
        ("sysbench", "FATAL: Failed to write file!", "Failed to write"),
        ("iperf3", "iperf3: error - control socket has closed unexpectedly", "control socket"),
        ("tpcc", "", "audit failed"),
        ("pairs:qps", "Result is : INVALID", "LoadGen"),
    ],
)
def test_a_run_that_its_tool_rejects_keeps_its_value_and_says_why(name, rejection, reason):
    log, _, value = SAMPLES[name]
    result = find_parser(name)(log + rejection)
    assert result.value == value
    assert reason in result.invalid


def test_reports_of_no_failure_reject_nothing():
    fine = "stress-ng: info:  [7] failed: 0\nstress-ng: info:  [7] metrics untrustworthy: 0\n"
    assert not find_parser("stress")(SAMPLES["stress"][0] + fine).invalid


@pytest.mark.slow
def test_the_command_shows_an_invalid_result_and_fails():
    done = trimtab_parse("--parser", "tpcc", "-", "--json", log=SAMPLES["tpcc"][0])
    result = json.loads(done.stdout)
    assert (done.returncode, result["value"]) == (1, 120.5)
    assert result["invalid"] in done.stderr
