"""A little of everything that a home stores: how to make it, and what the public API says of it.

`facts` must go on reading every backup in tests/cli/backup/stored, so only add to it.
"""

import copy
import dataclasses
import hashlib
import json

from benchmarks.faulty_job import Plan
from tests.manifests.cpe.manifests import benchmark, items
from tests.optimizer.benchmarks.servers import request
from tests.support import ROOT
from tests.support.brain import GIB, Wire
from tests.support.waiting import wait_for
from trimtab.errors import NotFoundError

JOB, SEARCH, BENCHMARK = "team/train", "team/search", "team/bench"
DLROVER_RUN = "0b0e5c1e-0000-4000-8000-000000000001"


def fill(stack):
    """The stack needs TRIMTAB_AUTO_TRACE=on, and `python` on its PATH."""
    plan = Plan(JOB, ranks=2, steps=10**6, step_seconds=0.05, evaluate_every=10**6)
    plan = dataclasses.replace(plan, fault="data_loader", size=2, culprit=1, first_step=1)
    trainer = ("python", "-m", "benchmarks.faulty_job", json.dumps(dataclasses.asdict(plan)))
    launcher = ("trimtab", "run", "--name", JOB, "--cpu", 2, "--memory", "1Gi", "--")
    with stack.client() as client:
        with stack.spawn(*launcher, *trainer, cwd=ROOT) as training:
            wait_for(lambda: client.diagnose(JOB).findings, ignoring=NotFoundError, seconds=120)
            client.trace_on(JOB, "FP", ranks=[0])
            training.communicate()
        wait_for(lambda: client.advise(JOB).runs, ignoring=NotFoundError)
        # A search stores its caller's variables and directory, so those are kept plain.
        plain = {"PATH": "/usr/bin:/bin", "TRIMTAB_HOME": str(stack.home)}
        caller = copy.copy(stack)
        caller.environment = plain
        script = 'echo qps={batch}; echo kept > "$TRIMTAB_TRIAL_DIR/model"; test {batch} != 64'
        search = ("--name", SEARCH, "--job", JOB, "--param", "batch=16,32,64", "--maximize", "qps")
        caller.cli("tune", *search, "--", "sh", "-c", script, cwd="/")
        iteration = {"iterations": items(size=[1, 2])}
        manifest = benchmark(BENCHMARK, "echo score={{ .size }}", iteration=iteration, repetition=2)
        caller.cli("apply", "-f", "-", "--wait", input=manifest.decode(), cwd="/")
        wait_for(lambda: client.advise(JOB).best_configuration)
    with Wire(stack) as wire:
        job = wire.job("team/dlrover", run_id=DLROVER_RUN).request(worker=(2, 4, 8 * GIB))
        job.sample(times=3, worker=[(2.5, 3 * GIB), (2.0, 2 * GIB)]).end()


def facts(stack):
    """Only what was stored, and nothing that a better algorithm would work out differently."""
    with stack.client() as client, Wire(stack) as wire:
        advice = client.advise(JOB)
        found = {
            "jobs": {job.name: [job.id, job.state] for job in client.jobs()},
            "runs": [
                [r.state, r.command, [role.memory_peak_bytes for role in r.usage]]
                for r in client.runs(JOB)
            ],
            "steps": _digest((s.rank, s.number, s.duration_ns) for s in client.steps(JOB)),
            "spans": _digest(
                (s.rank, s.name, s.start_ns, s.duration_ns) for s in client.spans(JOB)
            ),
            "findings": [
                [finding.cause, finding.ranks, finding.slowdown, finding.evidence]
                for diagnosis in client.diagnoses(JOB)
                for finding in diagnosis.findings
            ],
            "switches": [
                [[s.name, s.ranks] for s in state.switches if s.on]
                for state in client.trace_history(JOB)
            ],
            "advice": [advice.runs, bool(advice.memory_bytes), advice.best_configuration.values],
            "brain": wire.job(run_id=DLROVER_RUN).metrics(),
            "experiments": {name: _experiment(client, name) for name in (SEARCH, BENCHMARK)},
            "results": [
                [r.scenarios, r.key, r.values] for r in client.benchmark_results(BENCHMARK)
            ],
            "raw_logs": [_raw_log(stack, trial) for trial in client.experiment(BENCHMARK).trials],
            "files": [file.read_text() for file in stack.home.glob("trials/*/*/model")],
        }
    assert all(found.values()), found
    return json.loads(json.dumps(found))


def _digest(rows):
    rows = sorted(rows)
    return rows and [len(rows), hashlib.sha256(json.dumps(rows).encode()).hexdigest()[:16]]


def _experiment(client, name):
    experiment = client.experiment(name)
    trials = {
        t.name: [t.state, t.values, t.metrics, b"".join(client.trial_log(t.name)).decode()]
        for t in experiment.trials
    }
    return {"state": experiment.state, "trials": trials}


def _raw_log(stack, trial):
    names = {"benchmark": trial.experiment, "job": trial.name}
    body = {key: name.partition("/")[2] for key, name in names.items()} | {
        "pod": trial.benchmark.pod
    }
    address = stack.address("optimizer-service", "http")
    reply = json.loads(request(address, "/log", body, stack.token("reader"))[1])
    assert reply["status"] == "OK", reply
    return reply["msg"]
