"""Sound calls of every RPC, in an order in which each succeeds.

A story takes a name of its own, and gives each call's method and request. The methods that change
nothing are marked by a leading `?`.
"""

import base64
import functools
import gzip
import json
import time

from tests.manifests.cpe import manifests
from tests.support.receiver import Receiver

SECOND = 10**9
# Stands for the name that the first trial turns out to have.
TRIAL = "the-first-trial"
# Stand for the id and the code of the link that the story has made.
LINK_ID, LINK_CODE = "the-links-id", "the-links-code"
_SUMMARY = {
    "trimtab_run_summary": 1,
    "totals": {"steps": 50, "step_seconds": 0.1, "work_per_step": 8},
    "blocks": [0.1, 0.11],
    "phases": [{"name": "step", "seconds_per_step": 0.1, "error": 0.001}],
    "stacks": [{"phase": "step", "where": [{"function": "f"}], "seconds_per_step": 0.1}],
}


def _encoded(data):
    return base64.b64encode(data).decode()


def _report(member, sequence):
    numbers = list(range(30 * sequence, 30 * sequence + 30))
    starts = [number * SECOND // 10 for number in numbers]
    steps = {"number": numbers, "start_ns": starts, "duration_ns": [SECOND // 11] * 30}
    spans = {
        "labels": [{"switch": "Step", "name": "step"}],
        "label": [0] * 30,
        "thread": [1] * 30,
        "step": numbers,
        "start_ns": starts,
        "duration_ns": steps["duration_ns"],
    }
    batch = {
        "clock_offset_ns": time.time_ns() - 10 * SECOND,
        "steps": steps,
        "spans": spans,
        "samples": {"time_ns": [starts[0]], "cpu_cores": [1], "memory_bytes": [2**30]},
        "checkpoints": {"number": numbers[:1], "start_ns": starts[:1], "duration_ns": [1000]},
        "scheduling": {"time_ns": starts[:2], "running_ns": starts[:2], "waiting_ns": [0, 5]},
    }
    traced = {"first": numbers[0], "last": numbers[-1], "finished": True}
    piece = {"steps": 10, "phase": [0], "phase_seconds": [1], "signal": [0], "signal_value": [8]}
    piece |= {f"sample_{name}": [1] for name in ("stack", "state", "count", "seconds")}
    profile = {
        "slices": [
            piece | {"start_ns": n * SECOND, "end_ns": (n + 1) * SECOND, "sample_phase": [0]}
            for n in range(3)
        ],
        "phases": ["loading"],
        "signals": [{"name": "work", "unit": "items", "combine": "sum"}],
        "frames": [{"function": "decode", "name": "decode", "file": "/data.py", "line": 7}],
        "stack_parent": [0],
        "stack_frame": [0],
    }
    return {
        "profile": profile,
        "wants_alarm": True,
        "member_id": member,
        "sequence": sequence,
        "batch": batch,
        "usage": {"seconds": 9, "cpu_seconds": 9, "cpu_p95_cores": 1, "memory_peak_bytes": 2**30},
        "counters": {"steps": numbers[-1], "last_step": numbers[-1], "stepping_seconds": 6},
        "status": {"traced": traced | {"start_ns": starts[0], "end_ns": starts[-1]}},
        "gpus": [{"uuid": "GPU-1", "memory_bytes": 2**30, "busy": 0.5}],
    }


def _failed():
    where = [{"function": "decode", "file": "/data.py", "line": 7}]
    raised = [{"type": "ValueError", "message": "bad row", "where": where}]
    death = {"rank": 0, "time_ns": time.time_ns(), "exit_code": 1, "raised": raised, "where": where}
    report = {"deaths": [death], "outputs": [{"rank": 0, "text": "bad row"}]}
    return {"exit_code": 1, "post_mortem": report}


def job(name):
    full = f"odd/{name}"
    member = {"id": name, "rank": 0, "owner": True, "requested": {"memory_bytes": 2**33}}
    join = {"job": full, "run_id": name, "member": member}
    chunk = {"capture_id": name, "member_id": name, "data": _encoded(gzip.compress(b"{}"))}
    return [
        ("Reports/Join", join | {"age_seconds": 10, "setup": {"python": "3.12.1"}}),
        ("?Reports/GetTime", {}),
        ("Reports/Report", _report(name, 1)),
        ("Reports/UploadCapture", chunk | {"last": True}),
        ("TraceSwitches/SetSwitches", {"job": full, "switches": ["FP"], "on": True}),
        ("TraceSwitches/StartCapture", {"job": full, "first_step": 99, "steps": 1}),
        ("TraceSwitches/Watch", {"run_id": name, "member_id": name, "world_size": 1}),
        ("TraceSwitches/Acknowledge", {"member_id": name, "revision": 1}),
        (
            "TrainingDataTrace/ModifyTrainingDataTraceSwitch",
            {"jobNsName": full, "profilingSwitch": {"Step": "on"}},
        ),
        ("?TrainingDataTrace/GetTrainingDataTraceSwitch", {"jobNsName": full}),
        ("?TrainingDataTrace/SubscribeDataTraceSwitch", {"jobId": name}),
        ("?TraceSwitches/GetSwitches", {"job": full}),
        ("?TraceSwitches/ListChanges", {"job": full}),
        ("Passes/SpendPass", {"id": name}),
        ("?Passes/GetPass", {"id": name}),
        ("?Passes/IssueSignIn", {}),
        ("JobLinks/CreateJobLink", {"job": full, "lifetime_seconds": 60}),
        ("?JobLinks/ListJobLinks", {"job": full}),
        ("?JobLinks/GetJobLink", {"code": LINK_CODE}),
        ("?Diagnoses/Diagnose", {"job": full}),
        ("?Diagnoses/ListDiagnoses", {"job": full}),
        ("?Diffs/SummarizeRun", {"job": full, "run": name}),
        ("?Diffs/DiffRuns", {"job": full, "old_run": name, "fail_on_slowdown": 0.1}),
        ("?Diffs/DiffRuns", {"job": full, "baseline": _SUMMARY}),
        ("?Jobs/GetJob", {"name": full}),
        ("?Jobs/FindJob", {"run_id": name}),
        ("?Jobs/ListRuns", {"job": full}),
        ("?Jobs/ListMembers", {"run_id": name}),
        ("?Jobs/ReadBatches", {"run_id": name}),
        ("?Jobs/ReadProfiles", {"run_id": name}),
        ("?Jobs/ReadCapture", {"capture_id": name}),
        ("?Jobs/ListJobs", {"page_size": 1}),
        ("?JobViews/SearchJobs", {"page_size": 1}),
        ("?JobViews/ListRunRows", {"job": full}),
        ("?JobViews/GetCharts", {"run_id": name}),
        ("?Live/GetUse", {}),
        ("?Fleet/GetFleet", {"since_seconds": 99, "by": "job", "namespace": "odd", "limit": 2}),
        ("?Fleet/GetFleet", {"gpu_price": "h100-*=4,2.5", "core_price": "0.05"}),
        ("Reports/Leave", {"member_id": name, "wants_verdict": True} | _failed()),
        ("?ErrorOutputs/ReadErrorOutput", {"job": full, "rank": 0}),
        ("?Advisor/ListAdvice", {"page_size": 1}),
        ("?Operations/FollowEvents", {"since_seconds": 99, "stop_at_end": True, "subject": full}),
        ("?Operations/ListDeadLetters", {}),
        ("?Operations/GetVersions", {}),
        ("?Operations/GetDiskUse", {"by_namespace": True}),
    ]


def deleted_job(name):
    return [job(name)[0], ("Jobs/DeleteJob", {"name": f"odd/{name}"})]


@functools.cache
def _receiver():
    return Receiver()


def destination(name):
    named = {"name": f"told/{name}"}
    return [
        ("Notifications/AddDestination", named | {"url": _receiver().url, "kinds": ["hang"]}),
        ("?Notifications/ListDestinations", {}),
        ("?Notifications/TestDestination", named),
    ]


def removed_destination(name):
    return [destination(name)[0], ("Notifications/RemoveDestination", {"name": f"told/{name}"})]


def token(name):
    wanted = {"name": name, "role": "viewer", "namespaces": [name], "lifetime_seconds": 99}
    return [
        ("Tokens/CreateToken", wanted),
        ("Tokens/RotateToken", {"name": name, "grace_seconds": 9}),
        ("?Tokens/ListTokens", {}),
        ("?Tokens/ListChanges", {"token": name, "page_size": 1}),
        ("?Tokens/GetCaller", {}),
        ("Tokens/RevokeToken", {"name": name, "release_namespaces": True}),
    ]


def withdrawn_link(name):
    return [
        job(name)[0],
        ("JobLinks/CreateJobLink", {"job": f"odd/{name}"}),
        ("JobLinks/WithdrawJobLink", {"job": f"odd/{name}", "id": LINK_ID}),
    ]


def dlrover_job(name):
    def report(kind, **fields):
        meta = {"uuid": name, "name": name, "namespace": "odd", "user": "ada"}
        request = {"data_store": "base_datastore", "job_meta": meta, "metrics_type": kind}
        return "Brain/persist_metrics", request | fields

    def optimize(stage):
        pod = {"name": f"{name}-worker-0", "type": "worker", "is_oom": True}
        pod["resource"] = {"memory": 2**30, "cpu": 1}
        subject = {"uid": name, "state": {"pods": {pod["name"]: pod}}}
        config = {"customized_config": {"worker.memory.margin-percent": "0.2"}}
        request = {"type": f"job_stage_{stage}", "jobs": [subject], "config": config}
        return "Brain/optimize", request

    group = {"count": 1, "node_resource": {"cpu": 2, "memory": 4096}}
    pods = [
        {"pod_name": f"{name}-{role}-0", "cpu_usage": 1.9, "mem_usage": 2**30}
        for role in ("worker", "ps")
    ]
    running = {"global_step": 5, "running_pods": pods, "time_stamp": 1_790_000_000, "speed": 9}
    return [
        report(8, resource=json.dumps({"node_group_resources": {"worker": group, "ps": group}})),
        report(3, model_feature={"op_count": 5, "recv_op_count": 5}),
        *[report(4, runtime_info=running)] * 2,
        report(10, job_optimization={"plan": {"timestamp": 1}}),
        *map(optimize, ("create", "ps_initial", "worker_initial", "running", "worker_running")),
        report(5, job_exit_reason="Completed"),
        ("?Brain/get_job_metrics", {"job_uuid": name}),
        ("?Advisor/Advise", {"job": f"odd/{name}"}),
        ("?Advisor/ListPlans", {"run_id": name}),
    ]


def attribution(name):
    gpu = {"type": "cuda", "uuid": name}
    container = {"allocation_id": name, "container_id": name}
    pairs = {
        "AllocationContainer": container,
        "AllocationTask": {"allocation_id": name, "task_id": name, "name": name, "job_id": name},
        "ContainerGpu": {"container_id": name, "device": gpu},
        "ExperimentIdLabels": {"experiment_id": name, "labels": [name]},
        "JobExperiment": {"job_id": name, "experiment_id": name, "labels": [name]},
    }
    resources = container | {"runtime_id": name, "devices": [gpu]}
    calls = [
        *((f"Disassociate{kind}", request) for kind, request in pairs.items()),
        ("RemoveAllocationResources", resources),
        ("RemoveNode", {"id": name}),
        *((f"Associate{kind}", request) for kind, request in pairs.items()),
        ("AssociateContainerRuntimeId", {"container_id": name, "runtime_id": name}),
        ("AddAllocationResources", resources),
        ("AddNode", {"id": name, "addresses": ["127.0.0.1"], "pools": [name]}),
    ]
    return [(f"Attribution/{method}", request) for method, request in calls]


def experiment(name, value="a"):
    named, trial = {"name": f"odd/{name}"}, f"odd/{TRIAL}"
    spec = {
        "parameters": [
            {"name": "x", "choices": [value]},
            {"name": "n", "low": "1", "high": "2", "step": "1"},
        ],
        "objectives": [{"metric": "qps", "maximize": True}],
        "limits": [{"metric": "qps", "comparison": ">=", "bound": 0}],
        "command": {"words": ["sh", "-c", 'printf "<%s>\\n" "$1"; echo qps=1', "sh", "{x}"]},
        "max_trials": 1,
        "confirmations": 0,
        "algorithm": "grid",
    }
    result = {"namespace": "odd", "trial_name": TRIAL}
    attending = {"experiment": f"odd/{name}", "caller_id": name, "order_id": name}
    return [
        ("Experiments/Tune", named | {"job": f"odd/{name}", "spec": spec}),
        ("?Experiments/GetExperiment", named),
        ("DB/SaveResult", result | {"results": [{"key": "qps", "value": "1"}]}),
        ("?DB/GetResult", result),
        ("?Experiments/GetTrial", {"name": trial}),
        ("?Experiments/GetResource", named),
        ("?Experiments/ReadLog", {"trial": trial}),
        ("?Experiments/ExportExperiment", named | {"format": "csv"}),
        ("?Experiments/ListExperiments", {"page_token": "odd/z"}),
        ("?ExperimentViews/SearchExperiments", {"page_size": 1}),
        ("?ExperimentViews/GetImportance", named),
        ("Experiments/ResumeExperiment", named | {"max_trials": 2}),
        ("Experiments/PauseExperiment", named),
        ("Experiments/StopExperiment", named),
        ("Callers/Attend", attending | {"outcome": {"metrics": {"throughput": 1}}}),
        ("Speedups/StartSpeedup", {"job": f"odd/{name}", "command": ["python", value]}),
        ("?Speedups/FindSettings", {"job": f"odd/{name}", "command": ["python", value]}),
    ]


def benchmark(name):
    named = {"name": f"odd/{name}"}
    documents = [manifests.operator(f"odd/{name}"), manifests.benchmark(f"odd/{name}")]
    file = _encoded(b"---\n".join(documents))
    return [
        ("?Experiments/Plan", {"file": file}),
        ("Experiments/Apply", {"file": file, "builds": ["one"]}),
        ("Benchmarks/AnnounceBuilds", named | {"builds": ["two"]}),
        ("?Benchmarks/GetResults", named),
        ("?Benchmarks/Compare", named),
        ("Benchmarks/Reparse", named | {"parser": "pairs:score"}),
        ("?Benchmarks/ListOperators", {"page_token": "odd/z"}),
        ("?Benchmarks/GetOperator", named),
        ("Benchmarks/DeleteOperator", named),
    ]


def deleted_experiment(name):
    return [experiment(name)[0], ("Experiments/DeleteExperiment", {"name": f"odd/{name}"})]


def suggestions(name):
    space = {"min": "1", "max": "9", "step": "1"}
    spec = {
        "parameter_specs": {
            "parameters": [{"name": "x", "parameter_type": "DOUBLE", "feasible_space": space}]
        },
        "objective": {"type": "MAXIMIZE", "objective_metric_name": "qps"},
        "algorithm": {
            "algorithm_name": "random",
            "algorithm_settings": [{"name": "random_state", "value": "1"}],
        },
    }
    katib = {"experiment": {"name": name, "spec": spec}}
    trial = {
        "name": name,
        "spec": {"parameter_assignments": {"assignments": [{"name": "x", "value": "2"}]}},
        "status": {
            "condition": "SUCCEEDED",
            "observation": {"metrics": [{"name": "qps", "value": "1"}]},
        },
    }
    morphling = {
        "algorithm_name": "BayesianOpt",
        "sampling_number_specified": 3,
        "parameters": [{"name": "x", "parameter_type": "INT", "feasible_space": ["1", "2", "3"]}],
    }
    result = {"parameter_assignments": [{"key": "x", "value": "2"}], "object_value": 1}
    return [
        ("?v1.beta1.Suggestion/ValidateAlgorithmSettings", katib),
        (
            "?v1.beta1.Suggestion/GetSuggestions",
            katib | {"trials": [trial], "current_request_number": 1},
        ),
        ("?suggestion.Suggestion/ValidateAlgorithmSettings", morphling),
        (
            "?suggestion.Suggestion/GetSuggestions",
            morphling | {"required_sampling": 1, "existing_results": [result]},
        ),
    ]
