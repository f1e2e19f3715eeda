"""Jobs and trials show in `top`, the mappings and the job series with no further call."""

import io
import os
import pty
import signal
import socket
import subprocess
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from rich.console import Console
from rich.text import Text

from tests.support.attribution import DISCOVERY, fetch, mappings, read_targets, samples, targets
from tests.support.stack import TRIMTAB
from tests.support.tools import require_tool
from tests.support.waiting import wait_for
from trimtab import Client
from trimtab_cli.commands import top as top_command
from trimtab_collector.attribution.mappings import Gauge, Link
from trimtab_collector.jobs.heartbeat import is_busy
from trimtab_collector.usage.runs import throughput_of
from trimtab_collector.usage.use import use_of
from trimtab_collector.usage.workloads import Part, Throughput, Workload, all_links
from trimtab_core.site import site_from
from trimtab_protos.trimtab.collector import v1 as api

NOW = datetime(2030, 1, 1, tzinfo=UTC)
MINUTE = timedelta(minutes=1)
WAIT = "import os; print(os.getpid(), flush=True); input()"
TRAIN = """
import os, select, sys, trimtab
job = trimtab.init()
print(os.getpid(), flush=True)
while not select.select([sys.stdin], [], [], 0)[0]:
    with job.step():
        select.select([], [], [], 0.02)
job.finish()
"""


def series(stack, name):
    found = samples(fetch(stack, "/metrics"), name.partition("/")[2])
    return {each.name.removeprefix("trimtab_job_"): each.value for each in found}


def use(client, name):
    return next((job for job in client.use().jobs if name in (job.name, job.experiment)), None)


def finish(process):
    process.communicate("\n")
    assert process.returncode == 0


def test_a_job_has_series_and_mappings_until_it_ends(stack, client, name):
    flags = ("--name", name, "--cpu", 2, "--memory", "1Gi", "--labels", "vision, team-a")
    with stack.spawn(TRIMTAB, "run", *flags, "--", sys.executable, "-c", TRAIN) as process:
        wait_for(lambda: {"step_seconds", "memory_bytes"} <= series(stack, name).keys())
        found, run = series(stack, name), client.job(name).id
        assert (found["requested_cpu_cores"], found["requested_memory_bytes"]) == (2, 2**30)
        assert (found["ranks"], found["idle"], found["gpus"]) == (1, 0, 0)
        assert found["step_seconds"] >= 0.02
        assert found["steps_per_second"] <= 50
        assert found["memory_bytes"] > 2**20
        launcher = client.members(run)[0].id
        assert mappings(stack, run) == [
            ("AT", f"{run}.1", name, name, run),
            ("CA", f"{run}.1", launcher),
        ]
        assert {("JE", name, name), ("EL", name, "team-a")} < set(mappings(stack, name))
        top = stack.json("top")
        (node,) = [each for each in top["nodes"] if name in each["jobs"]]
        assert (node["name"], node["capacity"]["cpu_cores"]) == (
            socket.gethostname(),
            os.cpu_count(),
        )
        assert not targets(stack, socket.gethostname())
        (row,) = [line for line in stack.cli("top").stdout.splitlines() if line.startswith(name)]
        assert "/ 1 GiB" in row
        finish(process)
    wait_for(lambda: not (series(stack, name) or mappings(stack, name) or mappings(stack, run)))


def test_top_follows_an_idle_job_in_a_terminal_and_its_host_can_be_discovered(stack, name):
    flags = ("--idle-after-seconds=1", "--discover-job-hosts", "--dcgm-port=0", "--cadvisor-port=1")
    with (
        stack.replica("metrics-collector", *flags) as (replica, address),
        stack.spawn(TRIMTAB, "run", "--name", name, "--", "cat") as process,
    ):
        ours, theirs = pty.openpty()
        env = {"TRIMTAB_COLLECTOR_ADDR": address, "TERM": "xterm", "COLUMNS": "200"}
        with stack.spawn(TRIMTAB, "top", env=env, stdout=theirs) as top:
            shown = ""
            while not any(name in line and "idle" in line for line in shown.splitlines()):
                shown += os.read(ours, 2**16).decode(errors="replace")
            top.send_signal(signal.SIGINT)
            assert top.wait() == 0
        for end in (ours, theirs):
            os.close(end)
        with Client(addresses={"collector": address}, token=stack.token()) as impatient:
            assert use(impatient, name).idle_seconds >= 1
        port, host = replica.args[replica.args.index("--http-port") + 1], socket.gethostname()
        listed = read_targets(fetch(stack, DISCOVERY, address=f"127.0.0.1:{port}"))
        assert listed[host] == ([f"{host}:1"], "")
        finish(process)


def test_two_jobs_on_one_gpu_add_up_to_that_gpu(stack, client, name, tmp_path):
    source = Path(__file__).with_name("fake_nvml.c")
    build = [require_tool("gcc"), "-shared", "-fPIC", "-o", tmp_path / "libnvidia-ml.so.1", source]
    subprocess.run(build, check=True)
    env = {"LD_LIBRARY_PATH": str(tmp_path), "FAKE_NVML": str(tmp_path / "users")}
    other = f"{name}-sdk"
    with (
        stack.spawn(TRIMTAB, "run", "--name", name, "--", sys.executable, "-c", WAIT, env=env) as a,
        stack.spawn(sys.executable, "-c", TRAIN, env={**env, "TRIMTAB_JOB": other}) as b,
    ):
        first, second = (int(process.stdout.readline()) for process in (a, b))
        (tmp_path / "users").write_text(
            f"0 {first} 3000 30\n0 {second} 1000 10\n1 {first} 500 0\n1 1 9999 0\n"
        )

        def figures():
            jobs = [use(client, each) or api.JobUse() for each in (name, other)]
            return [(j.gpus, round(j.gpus_busy or 0, 6), j.gpu_memory_bytes) for j in jobs]

        wait_for(lambda: figures() == [(1.5, 0.6, 3500), (0.5, 0.2, 1000)])
        (node,) = [each for each in client.use().nodes if name in each.jobs]
        assert (node.gpus, node.gpus_busy) == (2, pytest.approx(0.8))
        assert len(mappings(stack, "GPU-0")) == 2
        finish(a)
        finish(b)
    assert client.job(name).run.usage[0].gpu_memory_peak_bytes == 3000
    assert wait_for(lambda: client.advise(name).gpu_memory_bytes) >= 3000
    wait_for(lambda: not mappings(stack, "GPU-0"))


def test_a_trial_is_attributed_to_its_experiment_while_it_runs(stack, client, name, tmp_path):
    script = 'while [ ! -e "$0" ]; do sleep 0.2; done; echo score=$1'
    tune = ("tune", "--name", name, "--param", "x=1,2", "--trials", 1, "--maximize", "score")
    tune += ("--memory", "256Mi")
    with stack.spawn(TRIMTAB, *tune, "--", "sh", "-c", script, tmp_path / "go", "{x}") as process:
        trial = wait_for(lambda: (found := use(client, name)) and found.memory_bytes and found)
        assert (trial.run_id, trial.nodes) == ("", [socket.gethostname()])
        assert series(stack, name)["requested_memory_bytes"] == 2**28
        assert [row[:4] for row in mappings(stack, name)] == [
            ("AT", f"{trial.name}.1", name, f"Trial 1 (Experiment {name})"),
            ("CA", f"{trial.name}.1", f"{trial.name}/command/command"),
            ("JE", name, name),
        ]
        (tmp_path / "go").touch()
        finish(process)
    # Sooner than a trial that is merely not heard of.
    wait_for(lambda: not (series(stack, name) or mappings(stack, name)), seconds=30)
    assert all(job.name != trial.name for job in client.jobs())


def part(**fields):
    return Part(**{"container_id": "c", "node": "n", "seen_at": NOW, "busy_at": NOW, **fields})


def total(*jobs):
    workloads = [Workload(f"a/{n}", NOW, parts) for n, parts in enumerate(jobs)]
    return use_of(workloads, [], NOW, MINUTE)


def test_sharers_that_each_saw_a_full_gpu_add_up_to_one():
    full = [api.GpuUse("g", 1, 1.0)]
    found = total([part(gpus=full), part(gpus=full)], [part(gpus=full), part(gpus=full)])
    assert [(job.gpus, job.gpus_busy) for job in found.jobs] == [(0.5, 0.5)] * 2
    assert (found.nodes[0].gpus, found.nodes[0].gpus_busy) == (1, 1)


def test_a_node_names_each_of_its_jobs_once_and_in_order():
    workloads = [Workload(name, NOW, [part()]) for name in ("a/z", "a/b", "a/z")]
    assert use_of(workloads, [], NOW, MINUTE).nodes[0].jobs == ["a/b", "a/z"]


def test_a_job_is_idle_only_if_all_of_it_is_measured_to_be():
    quiet, gone = (
        part(cpu_cores=0.0, busy_at=NOW - MINUTE),
        part(cpu_cores=4.0, seen_at=NOW - MINUTE),
    )
    jobs = total([quiet], [quiet, part(cpu_cores=1.0)], [quiet, gone], [part(busy_at=NOW - MINUTE)])
    assert [(job.idle, job.silent, job.cpu_cores) for job in jobs.jobs] == [
        (True, False, 0),
        (False, False, 1),
        (False, True, 0),
        (False, False, None),
    ]
    assert [is_busy(4, gpus) for gpus in ([], [None], [0.0], [0.0, 0.5])] == [1, 1, 0, 1]


def test_a_pod_that_is_not_measured_is_not_idle_and_one_that_spins_on_an_idle_gpu_is():
    def pod(name, **fields):
        return part(container_id=name, seen_at=None, **fields)

    long_ago = NOW - MINUTE
    rank = part(container_id="a", is_owner=False, gpus=[api.GpuUse("g", 1, 0.0)], busy_at=long_ago)
    unmeasured = [pod("a", cpu_cores=0.0, busy_at=long_ago), pod("b", busy_at=long_ago)]
    jobs = total(unmeasured, [pod("a", cpu_cores=1.0), rank], [pod("b", cpu_cores=1.0), rank])
    assert [job.idle for job in jobs.jobs] == [False, True, False]


def test_a_container_that_a_scheduler_has_or_two_jobs_share_is_not_ours_to_map():
    def job(name, runtime_id, *gpus):
        parts = [part(container_id=name, runtime_ids=[runtime_id], gpus=[*map(api.GpuUse, gpus)])]
        return Workload(f"a/{name}", NOW, parts)

    theirs = [Link(Gauge.CONTAINER_RUNTIME, ("r1", "c1")), Link(Gauge.GPU_CONTAINER, ("g1", "c1"))]
    jobs = [job("inside", "r1", "g1"), job("x", "r2", "g2"), job("y", "r2"), job("alone", "r3")]
    links = all_links(jobs, theirs)
    found = {link.values for link in links if link.gauge in (theirs[0].gauge, theirs[1].gauge)}
    assert found == {("r1", "c1"), ("g1", "c1"), ("g2", "x"), ("r3", "alone")}


def test_a_full_screen_keeps_the_idle_job_the_nodes_and_the_warning(monkeypatch):
    screen = Console(width=100, height=24, record=True, file=io.StringIO())
    monkeypatch.setattr(top_command, "stdout", screen)
    jobs = [api.JobUse(f"a/{n}", cpu_cores=n, idle=not n) for n in range(30)]
    nodes = [api.NodeUse(f"node-{n}") for n in range(30)]
    screen.print(top_command._screen(api.Use(jobs, nodes), Text("Out of date")))
    lines = screen.export_text().splitlines()
    assert len(lines) <= 24
    assert [line.split()[0] for line in lines[3:5]] == ["a/0", "a/29"]
    assert (lines[0], lines[-1]) == ("Out of date", "25 more; --once shows all")


def test_speed_is_recent_and_falls_to_zero_when_steps_stop():
    marks = [(1000, 100.0), (1002, 102.0), (1004, 104.0)]
    assert (
        throughput_of({"marks": marks, "step_seconds": 1, "stepped_at": NOW}).steps_per_second == 1
    )
    fast, slow = (
        part(throughput=Throughput(9, 1 / speed, speed, NOW - MINUTE)) for speed in (1, 0.01)
    )
    assert [job.steps_per_second for job in total([fast], [slow]).jobs] == [0, 0.01]


def test_a_process_finds_its_container_and_its_pod():
    runtime, pod = "ab" * 32, "0b0e7d0c-6d1c-4f0e-9d53-7a1f4c3b8e21"
    given = f"1 2 8:1 /var/lib/docker/containers/{runtime}/hostname /etc/hostname rw - ext4 a rw\n"
    hosts = f"1 2 8:1 /var/lib/kubelet/pods/{pod}/etc-hosts /etc/hosts rw - ext4 a rw\n"
    on_the_host = f"1 2 0:1 / /var/lib/docker/containers/{runtime}/mounts/shm rw - tmpfs a rw\n"
    found = [
        site_from(api.Capacity(), cgroups, mounts)
        for cgroups, mounts in (
            (f"0::/kubepods.slice/cri-containerd-{runtime}.scope\n", hosts),
            ("0::/\n", given),
            ("0::/user.slice\n", on_the_host),
        )
    ]
    assert [(site.container_runtime_ids, site.pod_uid) for site in found] == [
        ([runtime], pod),
        ([runtime], ""),
        ([], ""),
    ]
