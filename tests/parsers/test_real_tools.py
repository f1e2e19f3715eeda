"""Short runs of the real programs. Each result is checked against another figure of that run."""

import json
import re
import socket
import subprocess

import pytest

from tests.support.tools import require_tool
from trimtab_parsers import NoResultError, find_parser

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    def run(command, status=0):
        require_tool(command.split()[0])
        merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(command.split(), cwd=tmp_path, text=True, timeout=120, **merged)
        assert done.returncode == status, done.stdout
        return done.stdout

    return run


def shown(pattern, log):
    return float(re.findall(pattern, log)[-1])


@pytest.mark.parametrize(
    ("test", "key", "per_event"),
    [
        ("cpu", "cpu_eps", 1),
        ("memory --memory-block-size=1M", "transfered_mib_per_sec", 1),
        ("threads", "events_per_sec", 1),
        ("fileio --file-test-mode=rndrd", "read_throughput", 1 / 64),
        ("fileio --file-test-mode=seqrewr", "written_throughput", 1 / 64),
    ],
)
def test_sysbench(run, test, key, per_event):
    if test.startswith("fileio"):
        test += " --file-num=1 --file-total-size=1M --file-fsync-freq=0 --file-fsync-end=off"
        run(f"sysbench {test} prepare")
    log = run(f"sysbench {test} --time=2 run")
    result = find_parser("sysbench")(log)
    rate = shown(r"number of events: +(\d+)", log) / shown(r"total time: +([\d.]+)", log)
    assert (result.key, result.value) == (key, pytest.approx(rate * per_event, rel=0.2))


@pytest.mark.parametrize("flags", ["--metrics-brief", "--metrics --timestamp"])
def test_stress_ng(run, tmp_path, flags):
    log = run(f"stress-ng --cpu 1 --cpu-ops 100 --matrix 1 --matrix-ops 50 {flags} --yaml out")
    result = find_parser("stress")(log)
    rates = re.findall(r"bogo-ops-per-second-real-time: (\S+)", (tmp_path / "out").read_text())
    assert result.key == "cpu (real time) bogo ops/s"
    assert result.value == pytest.approx(float(rates[0]), abs=0.01)
    assert (result.values["cpu bogo ops"], len(result.values)) == (100, 12)


@pytest.mark.parametrize(
    ("flags", "direction"),
    [
        ("--rw=randread --time_based --runtime=2", "read"),
        ("--rw=write", "write"),
    ],
)
def test_fio_text_agrees_with_its_json(run, flags, direction):
    log = run(f"fio --name=t --size=1M --output-format=normal,json {flags}")
    start = log.index("{\n")
    report, end = json.JSONDecoder().raw_decode(log, start)
    figures = report["jobs"][0][direction]
    for part in (log[:start] + log[end:], log[start:end]):
        result = find_parser("fio")(part)
        assert result.value == pytest.approx(figures["iops_mean"] or figures["iops"], rel=0.05)
        latency = figures["clat_ns"]["mean"] / 1000
        assert result.values["clat_usec_avg"] == pytest.approx(latency, rel=0.01, abs=0.01)


def test_fio_adds_up_its_clones_and_directions(run):
    log = run("fio --name=t --size=1M --rw=randrw --numjobs=3 --output-format=normal,json")
    start = log.index("{\n")
    report, end = json.JSONDecoder().raw_decode(log, start)
    reads, writes = (
        sum(job[way]["iops_mean"] or job[way]["iops"] for job in report["jobs"])
        for way in ("read", "write")
    )
    for part in (log[:start] + log[end:], log[start:end], json.dumps(report)):
        result = find_parser("fio")(part)
        assert result.value == pytest.approx(reads + writes, rel=0.05)
        assert result.values["read_iops_avg"] == pytest.approx(reads, rel=0.05)


@pytest.mark.parametrize("form", ["normal", "json"])
def test_fio_that_fails_to_verify_is_invalid(run, form):
    log = run(f"fio --name=t --size=1M --rw=read --verify=crc32c --output-format={form}", status=1)
    try:
        reason = find_parser("fio")(log).invalid
    except NoResultError as error:
        reason = str(error)
    assert "ended with an error" in reason


@pytest.fixture
def port():
    """Stays bound, so no other test is given it. A server that reuses addresses can take it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


@pytest.fixture
def iperf3_port(port):
    require_tool("iperf3")
    command = f"iperf3 --server --bind 127.0.0.1 --port {port} --one-off --forceflush".split()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("listening" in line for line in server.stdout)
            yield port
        finally:
            server.kill()


@pytest.mark.parametrize(
    "flags", ["", "-P 2", "-f k", "-f K", "-u", "-R", "--get-server-output", "--json"]
)
@pytest.mark.server
def test_iperf3(run, iperf3_port, flags):
    log = run(f"iperf3 --client 127.0.0.1 --port {iperf3_port} -t 1 -b 20M {flags}")
    result = find_parser("iperf3")(log)
    if flags == "--json":
        assert result.value == json.loads(log)["end"]["sum_received"]["bits_per_second"] / 1e6
        return
    rows = re.findall(r"-([\d.]+) +sec +([\d.]+) (\w)Bytes.*receiver", log.split("Server out")[0])
    streams = [float(n) * 1024 ** " KMG".index(unit) * 8e-6 / float(t) for t, n, unit in rows[:2]]
    assert result.value == pytest.approx(sum(streams), rel=0.03)


@pytest.mark.parametrize("flags", ["-P 2", "--json"])
@pytest.mark.server
def test_iperf3_in_both_directions(run, iperf3_port, flags):
    log = run(f"iperf3 --client 127.0.0.1 --port {iperf3_port} -t 1 -b 20M --bidir {flags}")
    if flags == "--json":
        rates = [s["receiver"]["bits_per_second"] / 1e6 for s in json.loads(log)["end"]["streams"]]
    else:
        rows = re.findall(r"\d\]\[.* ([\d.]+) (\w)bits/sec.*receiver", log)
        rates = [float(rate) * 1000 ** ("KMG".index(unit) - 1) for rate, unit in rows]
    assert find_parser("iperf3")(log).value == pytest.approx(sum(rates), rel=0.02)


def test_a_run_without_a_report_has_no_result(run):
    with pytest.raises(NoResultError, match="--metrics-brief"):
        find_parser("stress")(run("stress-ng --cpu 1 --cpu-ops 1"))
