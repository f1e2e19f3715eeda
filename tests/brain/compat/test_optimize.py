"""`optimize`, against the running service."""

import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.brain import CREATE, GIB, Wire, unique
from tests.support.waiting import wait_for
from trimtab import Client
from trimtab_protos import brain
from trimtab_protos.trimtab.collector import v1 as collector

PS_INITIAL = "job_stage_ps_initial"
PS_RUNNING = "job_stage_ps_running"
WORKER_RUNNING = "job_stage_worker_running"
COLD = {"worker": (1, 12, 16 * GIB), "ps": (4, 12, 16 * GIB)}
LEARNED = {"worker": (1, 3, 3 * GIB), "ps": (2, 8, 6 * GIB)}


def complete(job):
    return job.sample(worker=[(2.5, 2 * GIB)], ps=[(4, 5 * GIB)] * 2).end()


def oom(name, memory=0):
    return brain.PodState(name, is_oom=True, resource=brain.PodResource(memory) if memory else None)


@pytest.fixture
def size():
    """A model's size, far from any other test's."""
    return [round(2 ** random.SystemRandom().uniform(8, 58)) for _ in range(3)]


def model(size, ratio=1.0):
    variables, ops, total = (round(figure * ratio) for figure in size)
    return brain.ModelFeature(variables, ops, total_variable_size=total)


def test_a_job_with_no_record_gets_the_cold_plan_recorded_and_published(wire, client):
    job = wire.job()
    assert job.plan(CREATE) == COLD
    [plan] = client.plans(job.id)
    assert plan.algorithms == ["worker_create", "ps_cold_create"]
    filters = {"event_type": "plan.issued", "subject": job.id}
    [event] = wait_for(lambda: list(client.events(since_seconds=600, follow=False, **filters)))
    assert event["data"]["reasons"] == plan.reasons != []


@pytest.mark.parametrize(
    "stage",
    [PS_INITIAL, PS_RUNNING, WORKER_RUNNING, "job_stage_running", "job_stage_worker_initial"],
)
def test_nothing_to_change_is_a_success(wire, client, stage):
    job = wire.job()
    assert job.plan(stage) is None
    assert client.plans(job.id) == []


def test_each_job_of_a_request_is_planned(wire):
    jobs = [wire.job().sample(times=3, worker=[(1, GIB)] * count) for count in (1, 0, 2)]
    plans = wire.optimize(WORKER_RUNNING, *(job.subject() for job in jobs)).job_optimize_plans
    assert [(p.job.uid, p.resource.task_group_resources["worker"].count) for p in plans] == [
        (jobs[0].id, 5),
        (jobs[2].id, 6),
    ]


def test_a_request_without_a_stage_gets_the_one_that_fits(wire):
    def groups(job):
        reply = wire.optimize("", job.subject(), brain_processor="base_optimize_processor")
        return set(reply.job_optimize_plans[0].resource.task_group_resources)

    assert groups(wire.job()) == {"worker", "ps"}
    assert groups(wire.job().sample(times=3, worker=[(1, GIB)])) == {"worker"}


def test_a_recurring_name_is_similar_within_its_namespace(wire, client, name):
    first = complete(wire.job(f"{name}-20261223"))
    second = wire.job(f"{name}-20261224").report(type="ps")
    assert second.plan(CREATE) == LEARNED
    assert client.plans(second.id)[0].similar_run_ids == [first.id]
    assert second.plan(CREATE, config={"optimizer.query.backward.time-period.hour": "0"}) == COLD
    assert wire.job(f"other-{name}-20261224").report(type="ps").plan(CREATE) == COLD


def test_a_crowd_of_newer_runs_does_not_hide_a_completed_one(wire, name):
    complete(wire.job(name))
    for _ in range(25):
        wire.job(name).end()
        wire.job(name).sample(worker=[(1, GIB)])
    assert wire.job(name).report(type="ps").plan(CREATE)["worker"] == LEARNED["worker"]


def test_a_workflow_is_similar_and_its_same_step_comes_first(wire):
    workflow = unique()

    def step(node):
        return wire.job().report(
            workflow_feature=brain.WorkflowFeature(workflow_id=workflow, node_id=node)
        )

    complete(step("train"))
    assert step("other").plan(CREATE) == LEARNED
    step("export").sample(worker=[(30, 40 * GIB)]).end()
    assert step("train").plan(CREATE) == LEARNED


def test_a_close_model_is_similar_unless_the_data_differs(wire, size):
    def job(ratio, data="clicks", rows=1000):
        dataset = brain.TrainingSetFeature(rows, data)
        return (
            wire.job().report(model_feature=model(size, ratio)).report(training_set_feature=dataset)
        )

    complete(job(1))
    assert job(1.05, rows=1100).plan(CREATE) == LEARNED
    assert (
        job(1.2).plan(CREATE)
        == job(1, "views").plan(CREATE)
        == job(1, rows=10**6).plan(CREATE)
        == COLD
    )


def test_a_shifted_job_meta_makes_no_jobs_similar_but_pod_names_do(wire, client):
    namespace = unique()

    def shifted(job_name):
        job = wire.job()
        job.meta.name, job.meta.namespace, job.meta.cluster = namespace, "cluster", "ada"
        job.prefix = f"{job_name}-edljob"
        return job.report(workflow_feature=brain.WorkflowFeature(job_name=namespace))

    complete(shifted("ctr"))
    assert shifted("other").plan(CREATE) == COLD
    assert shifted("ctr").sample(worker=[(1, 1)]).plan(CREATE) == LEARNED
    assert client.advise(f"{namespace}/ctr").runs == 1


def test_an_early_peak_outlives_the_sixty_samples(wire, name):
    job = wire.job(name).sample(worker=[(1, 10 * GIB)]).sample(times=60, worker=[(1, GIB)])
    assert job.plan(WORKER_RUNNING)["worker"][2] == 12 * GIB
    job.end()
    assert wire.job(name).report(type="ps").plan(CREATE)["worker"][2] == 15 * GIB


def test_requests_come_from_the_report_and_the_job_state(wire):
    job = wire.job().sample(times=3, ps=[(9, GIB), (1, GIB)], worker=[(1, GIB)] * 16)
    job.report(resource="not JSON")
    assert job.plan(PS_RUNNING) is None
    job.request(ps=(2, 10, 8 * GIB))
    assert job.plan(PS_RUNNING) == job.plan("job_stage_running") == {"job-ps-0": (0, 18, 0)}
    assert (
        job.plan(PS_RUNNING, brain.PodState("job-ps-0", resource=brain.PodResource(cpu=18))) is None
    )


def test_the_collectors_samples_and_requests_feed_the_algorithms(wire, name):
    run_id, now = unique(), time.time_ns()
    members = []
    for host, cores in (("x-ps-3", 9.0), ("x-worker-0", 1.5), ("x-worker-1", 1.5)):
        role = host.split("-")[1]
        members.append(wire.join(name, run_id, role=role, host=host, cpu=10, memory=8 * GIB))
        # Each member reads on its own schedule.
        times = [now - second * 10**9 - len(members) * 300_000_000 for second in range(8, 0, -1)]
        batch = collector.Batch(samples=collector.Samples(times, [cores] * 8, [2 * GIB] * 8))
        if role == "worker":
            batch.steps = collector.Steps(list(range(8)), times, [10**8] * 8)
        wire.use(members[-1], 2 * GIB, cores=cores, batch=batch)
        report = collector.ReportRequest(members[-1], 2, counters=collector.Counters(steps=8))
        wire.tell_collector("Report", report)
    job = wire.job(run_id=run_id)
    assert job.plan(PS_RUNNING) == {"x-ps-3": (0, 32, 0)}
    assert job.plan(WORKER_RUNNING) == {"worker": (2, 3, int(2.4 * GIB))}
    last = json.loads(job.metrics()["JobRuntime"])[-1]
    assert (last["worker_cpu"], last["speed"]) == ({"0": 1.5, "1": 1.5}, 2)

    for member in members:
        wire.leave(member)
    wire.join(name, next_id := unique())
    learned = {"worker": (1, 2, 3 * GIB), "ps": (2, 13, int(2.4 * GIB))}
    wait_for(lambda: wire.job(run_id=next_id).plan(CREATE) == learned)


def test_a_workers_oom_raises_memory_once_and_for_good(wire, client):
    job = wire.job()
    job.plan(CREATE)
    raised = 16 * GIB + 4 * 10**9
    with ThreadPoolExecutor(8) as pool:
        plans = list(pool.map(lambda _: job.plan(CREATE, oom("job-worker-0")), range(16)))
    assert plans == [{"worker": (0, 0, raised)}] * 16
    assert len(client.plans(job.id)) == 2
    assert job.plan(CREATE, oom("job-worker-1"))["worker"][2] == raised + 4 * 10**9
    assert job.plan(CREATE, oom("job-worker-0"))["worker"][2] == raised
    job.sample(times=3, worker=[(1, GIB)])
    assert job.plan(WORKER_RUNNING, oom("job-worker-0")) == {"worker": (5, 2, raised + 4 * 10**9)}


def test_hundreds_of_killed_workers_that_stay_listed_are_answered_once(wire):
    job = wire.job().sample(times=3, worker=[(1, GIB)])
    killed = [oom(f"job-worker-{number}") for number in range(1, 301)]
    memories = {job.plan(WORKER_RUNNING, *killed)["worker"][2] for _ in range(3)}
    assert len(memories) == 1


def test_an_oom_starts_from_the_request_or_a_reported_plan(wire):
    assert wire.job().request(worker=(2, 1, 40 * GIB)).plan(CREATE, oom("job-worker-7")) == {
        "worker": (0, 0, 40 * GIB + 4 * 10**9)
    }
    groups = {"worker": brain.TaskGroupResource(1, brain.PodResource(memory=GIB))}
    plan = brain.JobOptimizePlan(resource=brain.JobResource(groups))
    job = wire.job().report(job_optimization=brain.JobOptimization(plan=plan))
    assert job.plan(CREATE, oom("job-chief-0"))["worker"][2] == GIB + 4 * 10**9


def test_a_ps_oom_is_answered_for_that_pod(wire):
    assert wire.job().plan(PS_INITIAL, oom("job-ps-1", 4 * GIB)) == {"job-ps-1": (0, 0, 8 * GIB)}
    assert wire.job().plan(PS_INITIAL, oom("odd name")) == {"odd name": (0, 0, 32 * GIB)}
    even = wire.job().request(ps=(2, 4, 8 * GIB)).sample(ps=[(1, 7 * GIB)] * 2)
    assert even.plan(PS_INITIAL, oom("job-ps-0")) == {
        "ps": (4, 4, 8 * GIB),
        "job-ps-0": (0, 0, 16 * GIB),
    }


@pytest.mark.parametrize(
    ("stage", "uids", "fields", "named"),
    [
        ("job_stage_other", ["a"], {}, "type"),
        ("", ["a"], {}, "type"),
        (CREATE, [], {}, "jobs"),
        (CREATE, [""], {}, "jobs[0].uid"),
        (CREATE, ["a"], {"brain_processor": "other"}, "config.brain_processor"),
        (CREATE, ["a"], {"config": {"optimizer.ps.cold.cpu": "lots"}}, "optimizer.ps.cold.cpu"),
    ],
)
def test_a_bad_request_is_refused(wire, stage, uids, fields, named):
    with pytest.raises(grpc.RpcError) as refusal:
        wire.optimize(stage, *map(brain.OptimizeJobMeta, uids), **fields)
    assert refusal.value.code().name == "INVALID_ARGUMENT"
    assert refusal.value.details().startswith(f"{named}:")


def test_the_servers_settings_and_caps_hold_and_a_request_overrides_the_settings(stack, name):
    options = json.dumps({"optimizer.ps.cold.replica": 2, "ps.cold.memory": "2Gi"})
    settings = {"TRIMTAB_BRAIN_OPTIONS": options, "TRIMTAB_MAX_ADVISED_MEMORY": "8Gi"}
    with (
        stack.replica("brain-service", env=settings) as (_, address),
        Wire(stack, address) as wire,
        Client(addresses={"brain": address}, token=stack.token()) as client,
    ):
        job = wire.job()
        assert job.plan(CREATE) == {"worker": (1, 12, 8 * GIB), "ps": (2, 12, 2 * GIB)}
        assert "worker is capped" in client.plans(job.id)[0].reasons[-1]
        assert (
            job.plan(CREATE, config={"optimizer.ps.cold.replica": "7", "other": ""})["ps"][0] == 7
        )
        wire.run(name, 20 * GIB)
        advice = client.advise(name, max_memory_bytes=10 * GIB)
        assert (advice.memory_bytes, advice.capped) == (8 * GIB, True)
