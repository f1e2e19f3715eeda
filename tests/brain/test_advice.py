"""Advice through the SDK and the CLI, against the running services."""

import sys
from dataclasses import replace
from datetime import UTC, datetime

import grpc
import pytest
import yaml

from tests.support.brain import GIB, MIB, publish, unique
from tests.support.waiting import wait_for
from trimtab.errors import AccessDeniedError, NotFoundError
from trimtab_protos.trimtab.brain import v1 as api
from trimtab_runtime.events import Event


def holding(mib):
    """A command that holds this much for HOLD seconds."""
    hold = "time.sleep(float(os.environ.get('HOLD', 0.5)))"
    return (sys.executable, "-c", f"import os, time; b = b'x' * ({mib} << 20); {hold}")


def test_a_real_run_is_advised_at_once_and_sized_next_time(stack, shell, client, name):
    first = stack.cli("run", "--name", name, "--sized", "--cpu", 4, "--", *holding(100))
    assert "no history yet" in first.stderr
    advice = shell.json("advise", name)
    assert (
        100 * MIB < advice["roles"][0]["evidence"][0]["memory_peak_bytes"] < advice["memory_bytes"]
    )
    assert advice["memory_bytes"] < GIB / 2
    assert 0 < advice["cpu_cores"] < 2
    assert advice["roles"][0]["saved_cpu_cores"] == pytest.approx(4 - advice["cpu_cores"])
    assert advice["reasons"][0] in shell.cli("advise", name).stdout

    assert not client.advise(name, command=holding(100)).roles[0].from_other_commands
    assert "a guess from other commands" in shell.cli("advise", name, "--", *holding(900)).stdout

    stack.cli("run", "--name", name, "--sized", "--cpu", 3, "--", *holding(100))
    requested = client.job(name).run.usage[0].requested
    assert (requested.memory_bytes, requested.cpu_cores) == (advice["memory_bytes"], 3)


def test_a_real_oom_raises_memory_enough_for_the_next_run(stack, client, name):
    limited = ("--name", name, "--memory", "200Mi")
    stack.cli("run", *limited, "--", *holding(300), env={"HOLD": "60"}, status=137)
    assert "killed for lack of memory" in client.advise(name).reasons[0]
    assert "of memory" in stack.cli("run", "--name", name, "--sized", "--", *holding(300)).stderr


def test_a_run_that_broke_off_does_not_set_a_limit(stack, shell, wire, client, name):
    wire.run(name, MIB, exit_code=1)
    refused = shell.cli("advise", name, "--patch", status=1)
    assert (refused.stdout, "nothing to patch" in refused.stderr) == ("", True)
    assert "no advice yet" in shell.cli("advise", name).stdout
    stack.cli("run", "--name", name, "--sized", "--", "true")
    assert client.job(name).run.usage[0].requested.memory_bytes == 0


def test_with_no_history_it_says_so(shell, wire, client, name):
    assert "no history" in shell.cli("advise", name, status=2).stderr
    member = wire.join(name, unique())
    advice = shell.json("advise", name)
    assert (advice["memory_bytes"], advice["cpu_cores"], advice["runs"]) == (None, None, 0)
    assert "No history yet" in shell.cli("advise", name).stdout
    wire.use(member, 0, cores=0)
    wire.leave(member)
    advice = client.advise(name)
    assert (advice.memory_bytes, advice.cpu_cores) == (None, None)


def test_roles_gpu_memory_caps_and_the_patch(shell, wire, client, name):
    run_id = unique()
    members = [wire.join(name, run_id, role=r, memory=16 * GIB) for r in ("ps", "worker", "worker")]
    for member, peak, gpu in zip(members, (10, 1, 2), (0, 4, 4), strict=True):
        wire.use(member, peak * GIB, cores=peak, gpu=gpu * GIB)
        wire.leave(member)
    advice = client.advise(name, max_memory_bytes=11 * GIB)
    ps, worker = advice.roles
    assert (ps.memory_bytes, ps.memory_capped, ps.gpu_memory_bytes) == (11 * GIB, True, None)
    assert (worker.count, worker.cpu_cores, worker.memory_capped) == (2, 2.5, False)
    assert 2 * GIB < worker.memory_bytes == 16 * GIB - worker.saved_memory_bytes < 3 * GIB
    assert 4 * GIB < worker.gpu_memory_bytes == advice.gpu_memory_bytes < 6 * GIB
    assert (advice.memory_bytes, advice.capped) == (11 * GIB, True)
    assert "2 (capped)" in shell.cli("advise", name, "--max-cpu", 2).stdout

    assert "'ps', 'worker'" in shell.cli("advise", name, "--patch", status=2).stderr
    patch = yaml.safe_load(shell.cli("advise", name, "--patch", "--role", "worker").stdout)
    memory = f"{worker.memory_bytes // MIB}Mi"
    resources = {"requests": {"cpu": "2500m", "memory": memory}, "limits": {"memory": memory}}
    assert patch["spec"]["template"]["spec"]["containers"] == [
        {"name": "worker", "resources": resources}
    ]


def test_repeated_and_late_events_raise_memory_once(stack, wire, client, name):
    wire.run(name, 3 * GIB, memory=4 * GIB, oom=True)
    killed = client.job(name).run
    earlier = replace(
        killed, state="running", revision=1, usage=[replace(killed.usage[0], oom_killed=False)]
    )
    repeats = [
        Event.new(kind, name, run)
        for kind, run in [("job.ended", killed), ("job.usage", earlier)] * 3
    ]
    publish(stack, *repeats)
    assert client.advise(name).memory_bytes == 8 * GIB
    wire.run(name, 5 * GIB, memory=8 * GIB)
    settled = client.advise(name).memory_bytes
    publish(stack, *repeats)
    assert 5 * GIB < client.advise(name).memory_bytes == settled < 8 * GIB


def test_a_deleted_job_is_forgotten_whatever_arrives_late(stack, wire, client, name):
    old = wire.job(run_id=wire.run(name, 30 * GIB))
    old.plan("job_stage_create")
    wait_for(lambda: name in [advice.job for advice in client.advise_all()], pause=0.2)
    late = Event.new("job.ended", name, client.job(name).run)
    client.delete_job(name)
    with pytest.raises(NotFoundError):
        client.advise(name)
    wait_for(lambda: not client.plans(old.id))
    publish(stack, late)

    def refusal():
        """The collector's own events may be late too, and each leaves a record for a moment."""
        try:
            old.metrics()
        except grpc.RpcError as error:
            return error.code()

    assert wait_for(refusal) == grpc.StatusCode.NOT_FOUND
    assert name not in [advice.job for advice in client.advise_all()]
    wire.run(name, GIB)
    assert client.advise(name).memory_bytes < 2 * GIB


def test_advice_is_learned_from_events_and_given_without_the_collector(stack, wire, client, name):
    wire.run(name, GIB)
    wait_for(lambda: name in [advice.job for advice in client.advise_all()], pause=0.2)
    with stack.frozen("metrics-collector"):
        advice = client.advise(name)
        assert wire.job().plan("job_stage_create")
    assert advice.memory_bytes > GIB
    assert "collector did not answer" in advice.reasons[-1]


def test_jobs_are_ranked_by_waste(stack, shell, wire, client, name):
    for suffix, memory, seconds in (("some", 64, 3600), ("most", 32, 36_000), ("none", 1, 10**6)):
        wire.run(f"{name}-{suffix}", GIB, memory=memory * GIB, seconds=seconds)
    wire.run(f"{name}-tied", GIB)

    def ours():
        return [advice for advice in client.advise_all() if advice.job.startswith(name)]

    wait_for(lambda: len(ours()) == 4, pause=0.2)
    most, some = ours()[:2]
    assert (most.job, some.job) == (f"{name}-most", f"{name}-some")
    assert some.waste.memory_gib_hours == pytest.approx(64 - some.memory_bytes / GIB)
    table = shell.cli("advise", "--all").stdout
    assert table.index(most.job) < table.index(some.job) < table.index(f"{name}-none")

    paged, request = [], api.ListAdviceRequest(page_size=1)
    while not paged or request.page_token:
        reply = wire.call("/trimtab.brain.v1.Advisor/ListAdvice", request, stack.token())
        page = api.ListAdviceReply.parse(reply)
        paged += [advice.job for advice in page.advice]
        request.page_token = page.next_page_token
    assert [job for job in paged if job.startswith(name)] == [advice.job for advice in ours()]


def test_the_best_configuration_of_the_latest_search_is_shown(stack, shell, wire, client, name):
    def finished(best):
        data = {"name": "team/search", "state": "succeeded", "job": name, "best": best}
        return Event(unique(), "experiment.finished", "team/search", datetime.now(UTC), data)

    wire.run(name, GIB)
    old = finished({"name": "t1", "values": {"batch": 8}, "metrics": {}})
    new = finished(
        {
            "name": "t2",
            "values": {"$a.b": "[red]", "batch": 64},
            "metrics": {"qps": 9.5, "x": "NaN"},
        }
    )
    publish(stack, new, old, finished(None))
    best = client.advise(name).best_configuration
    assert (best.trial, best.values, best.metrics) == (
        "t2",
        {"$a.b": "[red]", "batch": "64"},
        {"qps": 9.5},
    )
    assert "$a.b=[red] batch=64 (qps 9.5)" in shell.cli("advise", name).stdout


def test_dlrover_jobs_get_advice_and_a_scaling_curve(shell, wire, client, name):
    for workers, speed in ((1, 10), (2, 19), (4, 35), (8, 36)):
        job = wire.job(name).request(worker=(workers, 8, 16 * GIB))
        job.sample(speed=speed, worker=[(2, GIB)] * workers, ps=[(1, 4 * GIB)]).end()
    advice = client.advise(f"{name}-20261224")
    assert [(role.role, role.requested_cpu_cores) for role in advice.roles] == [
        ("ps", None),
        ("worker", 8),
    ]
    assert [point.speed for point in advice.scaling.points] == [10, 19, 35, 36]
    assert "stop paying past 4" in shell.cli("advise", name).stdout


def test_advice_needs_the_admin_token(stack, wire, name):
    with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
        wire.call("/trimtab.brain.v1.Advisor/Advise", api.AdviseRequest(name))
    with stack.client("trainer") as trainer, pytest.raises(AccessDeniedError):
        trainer.advise(name)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [((), "JOB"), (("a", "--all"), "--all"), (("a", "--max-memory", "512"), "--max-memory")],
)
def test_mistakes_are_named(shell, arguments, named):
    assert shell.cli("advise", *arguments, status=2).stderr.startswith(f"trimtab: {named}:")
