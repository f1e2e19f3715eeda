"""persist_metrics and get_job_metrics, against the running service."""

import json
import math
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from tests.support.brain import GIB, unique
from tests.support.waiting import wait_for
from trimtab_protos import brain

KEYS = {
    *("UID", "HyperParamsFeature", "JobFeature", "DatasetFeature", "ModelFeature", "JobRuntime"),
    *("ExitReason", "Optimization", "Type", "Resource", "CustomizedData"),
}


def shown(job, key):
    return json.loads(job.metrics()[key])


def test_unset_values_are_empty_strings(wire):
    job = wire.job().report(type="ParameterServerStrategy")
    assert job.metrics() == dict.fromkeys(KEYS, "") | {
        "UID": job.id,
        "Type": "ParameterServerStrategy",
    }


def test_hyper_parameters_and_the_data_set_merge(wire):
    job = wire.job().report(training_hyper_params=brain.TrainingHyperParams(batch_size=64))
    assert shown(job, "HyperParamsFeature") == {"batch_size": 64, "epoch": 0}
    job.report(training_hyper_params=brain.TrainingHyperParams(-1, 3, 2**63 - 1))
    assert shown(job, "HyperParamsFeature") == {
        "batch_size": 64,
        "epoch": 3,
        "max_steps": 2**63 - 1,
    }
    job.report(
        training_set_feature=brain.TrainingSetFeature(dataset_name="$clicks", storage_size=5)
    )
    job.report(training_set_feature=brain.TrainingSetFeature(dataset_size=9))
    assert shown(job, "DatasetFeature") == {
        "dataset_size": 9,
        "dataset_name": "$clicks",
        "storage_size": 5,
    }


def test_the_workflow_the_model_and_texts_are_replaced(wire):
    job = wire.job(run_id=f"$a.b/*> é {unique()}")
    job.report(workflow_feature=brain.WorkflowFeature(job_name="a", node_id="n", is_prod=True))
    job.report(workflow_feature=brain.WorkflowFeature(user_id="ada"))
    job.report(model_feature=brain.ModelFeature(variable_count=3, flops=7))
    lists = {"kv_embedding_dims": [8, 16], "tensor_alloc_bytes": {"$a.b": 2**40}}
    job.report(model_feature=brain.ModelFeature(op_count=2, **lists))
    assert shown(job, "JobFeature") == {
        "job_name": "",
        "user_id": "ada",
        "code_address": "",
        "workflow_id": "",
    }
    assert shown(job, "ModelFeature") == {"variable_count": 0, "op_count": 2, **lists}
    texts = {
        "job_exit_reason": "ExitReason",
        "resource": "Resource",
        "customized_data": "CustomizedData",
        "extra_info": "ExtraInfo",
    }
    for field, key in texts.items():
        job.report(**{field: "first"}).report(**{field: '{"$set": \0'})
        assert job.metrics()[key] == '{"$set": \0'


def test_sixty_samples_are_kept_with_every_role_and_the_whole_runs_peaks(wire):
    job = wire.job().sample(worker=[(8, 9 * GIB), (1, GIB)])
    for step in range(1, 62):
        roles = {"worker": [(1.5, GIB)], "ps": [(2, 5)], "chief": [(3, 6)], "evaluator": [(4, 7)]}
        job.sample(step=step, time=100 + step, speed=1.239, master=[(9, 9)], **roles)
    samples = shown(job, "JobRuntime")
    assert [sample["global_step"] for sample in samples] == list(range(2, 62))
    assert samples[-1] == {
        "global_step": 61,
        "time_stamp": 161,
        "speed": 1.24,
        "worker_cpu": {"0": 1.5},
        "worker_memory": {"0": GIB},
        "ps_cpu": {"0": 2},
        "ps_memory": {"0": 5},
        "chief_cpu": {"0": 3},
        "chief_memory": {"0": 6},
        "evaluator_cpu": {"0": 4},
        "evaluator_memory": {"0": 7},
    }
    assert shown(job, "Peaks")["worker"] == {"cpu": 8, "memory": 9 * GIB, "total_memory": 10 * GIB}


def test_an_optimization_without_a_plan_joins_the_one_before(wire):
    job = wire.job()
    for time, has_plan in enumerate([False, False, True, False], 1):
        plan = brain.JobOptimizePlan(timestamp=2**64 - 1) if has_plan else None
        states = [brain.JobState(timestamp=time, speed=0.1)]
        job.report(job_optimization=brain.JobOptimization(time, plan=plan, job_states=states))
    job.report(metrics_type=6, job_optimization=brain.JobOptimization(timestamp=9))
    first, second = shown(job, "Optimization")
    assert first["job_states"] == [{"timestamp": 1, "speed": 0.1}, {"timestamp": 2, "speed": 0.1}]
    assert (second["plan"], len(second["job_states"])) == ({"timestamp": 2**64 - 1}, 2)
    assert shown(job, "OptimizationResult") == {"timestamp": 9}


def test_a_report_that_is_sent_again_is_stored_once(wire):
    job = wire.job()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: job.sample(time=100, worker=[(1, GIB)]), range(8)))
    for time, cores in [(101, 1), (100, 1), (101, 2), (101, 1), (0, 1), (0, 1)]:
        job.sample(time=time, worker=[(cores, GIB)])
    assert [each.get("time_stamp", 0) for each in shown(job, "JobRuntime")] == [100, 101, 101, 0, 0]
    other = wire.job()
    for time in (7, 5, 7, 6, 5):
        optimization = brain.JobOptimization(time, plan=brain.JobOptimizePlan(timestamp=time))
        for each in (job, other):
            each.report(job_optimization=optimization)
    for each in (job, other):
        assert [entry["timestamp"] for entry in shown(each, "Optimization")] == [7, 5, 6]


def test_concurrent_reports_lose_nothing_and_share_few_events(wire, client, name):
    job = wire.job(name)
    with ThreadPoolExecutor(32) as pool:
        calls = [pool.submit(job.sample, step=step, worker=[(1, step)]) for step in range(60)]
        for fields in ({"batch_size": 1}, {"epoch": 2}, {"max_steps": 3}):
            calls.append(
                pool.submit(job.report, training_hyper_params=brain.TrainingHyperParams(**fields))
            )
    for call in calls:
        call.result()
    assert sorted(sample["global_step"] for sample in shown(job, "JobRuntime")) == list(range(60))
    assert shown(job, "HyperParamsFeature") == {"batch_size": 1, "epoch": 2, "max_steps": 3}
    assert wait_for(lambda: announced(client, name))[0]["run_id"] == job.id
    assert len(announced(client, name)) < 10


def announced(client, name):
    events = client.events(
        since_seconds=600, follow=False, event_type="metrics.persisted", subject=name
    )
    return [event["data"] for event in events]


def test_a_crash_loses_neither_a_report_nor_its_event(stack, wire, client, name):
    job = wire.job(name).report(type="kept")
    stack.kill("brain-service")
    assert job.metrics()["Type"] == "kept"
    assert wait_for(lambda: announced(client, name)) == [
        {"run_id": job.id, "job": name, "reports": 1}
    ]


def pod(**fields):
    return brain.RuntimeInfo(running_pods=[brain.PodMeta(**{"pod_name": "a-ps-0", **fields})])


@pytest.mark.parametrize(
    ("fields", "status", "named"),
    [
        ({"type": "x", "data_store": "other"}, "INVALID_ARGUMENT", "data_store"),
        ({"type": "x", "metrics_type": 4}, "INVALID_ARGUMENT", "metrics_type"),
        ({}, "INVALID_ARGUMENT", "metrics"),
        ({"runtime_info": brain.RuntimeInfo(speed=math.nan)}, "INVALID_ARGUMENT", "speed"),
        ({"runtime_info": pod(mem_usage=math.inf)}, "INVALID_ARGUMENT", "mem_usage"),
        ({"runtime_info": pod(cpu_usage=-1)}, "INVALID_ARGUMENT", "cpu_usage"),
        ({"runtime_info": pod(pod_name="x" * 300)}, "INVALID_ARGUMENT", "pod_name"),
        ({"customized_data": "x" * 2**20}, "RESOURCE_EXHAUSTED", "customized_data"),
    ],
)
def test_a_bad_report_is_refused_and_leaves_no_record(wire, fields, status, named):
    job = wire.job()
    with pytest.raises(grpc.RpcError) as refusal:
        job.report(**fields)
    assert refusal.value.code().name == status
    assert named in refusal.value.details()
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        job.metrics()


def test_an_empty_uuid_matches_nothing(wire):
    wire.job().report(type="x")
    for method, message in (
        ("persist_metrics", brain.JobMetrics(metrics_type=7, type="x")),
        ("get_job_metrics", brain.JobMetricsRequest()),
    ):
        with pytest.raises(grpc.RpcError, match="uuid: must not be empty"):
            wire.call(f"/brain.Brain/{method}", message)
