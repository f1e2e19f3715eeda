"""What NVML says of real jobs, and which GPU a trial is given."""

import sys

import pytest

from tests.support.waiting import wait_for
from trimtab_core.usage.gpus import gpu_models

pytestmark = pytest.mark.usefixtures("real_gpu")

# Long enough for several of NVML's readings.
_STEPS_SECONDS = 30
COUNT_GPUS = "import torch; torch.ones(1).cuda(); print(f'gpus={torch.cuda.device_count()}')"


def judged(client, name, process):
    assert process.stdout.readline() == "ready\n"

    def has_run_a_while():
        diagnosis = client.diagnose(name)
        return diagnosis if diagnosis.time and diagnosis.time.steps > _STEPS_SECONDS else None

    return wait_for(has_run_a_while, seconds=120, pause=2)


def test_nvml_names_each_gpu_and_its_memory():
    assert gpu_models()
    assert all(each.name and each.memory_bytes > 2**30 for each in gpu_models().values())


def test_a_job_that_keeps_its_gpu_busy_has_no_finding(client, name, watched):
    with watched("healthy") as process:
        diagnosis = judged(client, name, process)
        (use,) = [each for each in client.use().jobs if each.name == name]
    assert diagnosis.findings == []
    assert not any("NVML" in note for note in diagnosis.notes)
    assert use.gpus_busy > 0.8
    assert use.gpu_memory_bytes > 2**28


def test_a_job_that_starves_its_gpu_is_told_so_with_no_trace(client, name, watched):
    with watched("starved") as process:
        finding = judged(client, name, process).findings[0]
    assert finding.cause == "gpu_idle"
    assert finding.where[0].file.endswith("jobs.py")


def test_a_job_on_the_cpu_that_only_holds_a_context_starves_nothing(client, name, watched):
    with watched("only_pins_memory") as process:
        assert "gpu_idle" not in [each.cause for each in judged(client, name, process).findings]


def test_a_trial_is_pinned_to_the_one_gpu_that_it_asks_for(stack, client, name):
    search = ("--param", "x=1,2", "--trials", 2, "--maximize", "gpus", "--gpus", 1)
    stack.cli("tune", "--name", name, *search, "--", sys.executable, "-c", COUNT_GPUS, "{x}")
    assert {trial.metrics["gpus"] for trial in client.experiment(name).trials} == {1}
