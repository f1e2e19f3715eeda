"""Settings in real PyTorch jobs, which set the values themselves."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.settings.jobs import script, snapshot, trial
from trimtab.settings import SETTINGS, environment_for
from trimtab.settings.setting import Effect, State
from trimtab_cli.launch.pythons import PROBE_FOLDER
from trimtab_cli.trial.plan import StoppingRule, TrialPlan
from trimtab_cli.trial.start import run_trial

TRAINING = """\
import gc, os, time, torch
from torch.utils.data import DataLoader, Dataset
torch.set_num_threads(3)
torch.autograd.set_detect_anomaly(True)
gc.set_threshold(50)
class Slow(Dataset):
    level = 0
    def __len__(self): return 400
    def __getitem__(self, index):
        time.sleep(0.005)
        return torch.full((4,), index / 400 + self.level)
torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1, find_unused_parameters=True)
loader = DataLoader(Slow(), 4, num_workers=0)
optimizer = torch.optim.AdamW(model.parameters())
with torch.profiler.profile() as profiler:
    for step, batch in enumerate(loader, 1):
        model(batch).square().mean().backward()
        optimizer.step()
        torch.save(model.state_dict(), "last.pt")
"""  # noqa: E501
SHOW = """
if step == 5 and os.environ.get("RANK", "0") == "0":
    profiler.stop()
    profiled = sum(event.name.startswith("Optimizer.step") for event in profiler.events())
    print("has", loader.num_workers, loader.prefetch_factor, loader.persistent_workers, len(batch),
        torch.get_num_threads(), torch.is_anomaly_enabled(), gc.get_freeze_count() > 0,
        gc.get_threshold()[0], optimizer.defaults["fused"], model.bucket_bytes_cap >> 20,
        model.find_unused_parameters, profiled, flush=True)
"""


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def in_the_loop(code):
    return TRAINING + "".join(f"        {line}\n" for line in code.strip().splitlines())


def test_a_baseline_gives_the_jobs_own_values_with_their_lines_and_its_diagnosis(tmp_path):
    command = script(in_the_loop("loader.dataset.level = step // 3"))
    Path("last.pt").write_text("the user's")
    before = snapshot(tmp_path)
    plan = TrialPlan(command, stop=StoppingRule(steps=90), diagnose=True)
    result = asyncio.run(run_trial(plan))
    assert result.throughput, (result.problem, result.output)
    assert snapshot(tmp_path) == before
    seen = {name: (each.had, each.line) for name, each in result.settings.items()}
    assert seen["threads"] == ("3", 3)
    assert seen["debug_modes"] == ("on", 4)
    assert seen["gc_threshold"] == ("50", 5)
    assert seen["num_workers"] == ("0", 17)
    assert seen["fused_optimizer"] == ("false", 18)
    assert "bucket_cap_mb" not in seen
    assert "Slow.level changes during an epoch" in result.settings["num_workers"].reason
    assert SETTINGS["num_workers"].values(result.settings["num_workers"], result.machine) == []
    assert "data_loader" in {finding.cause for finding in result.findings}
    assert list(result.losses) == list(range(1, 91))


def test_settings_take_effect_in_every_rank_under_torchrun():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    values = {
        "num_workers": "2",
        "prefetch_factor": "3",
        "persistent_workers": "true",
        "batch_size": "8",
        "threads": "1",
        "debug_modes": "off",
        "gc_freeze": "true",
        "gc_threshold": "9000",
        "fused_optimizer": "true",
        "bucket_cap_mb": "7",
        "find_unused_parameters": "false",
        "precision": "bf16",
        "allocator": "retain",
    }
    result = trial([*torchrun, script(in_the_loop(SHOW))[1]], 12, **values)
    assert result.throughput, (result.problem, result.output)
    assert "has 2 3 True 8 1 False True 9000 True 7 False 2" in result.output
    assert {result.settings[name].state for name in values} == {State.APPLIED}
    assert result.settings["num_workers"].effect is Effect.NOTHING
    assert result.settings["bucket_cap_mb"].had == "1"
    assert result.machine.ranks == 2


def test_workers_never_change_which_samples_a_loader_gives():
    def run(values):
        environment = {"PYTHONPATH": PROBE_FOLDER, "TRIMTAB_DISABLED": "1"}
        environment |= os.environ | environment | environment_for(values, os.environ)
        command = [sys.executable, Path(__file__).with_name("loaders_job.py")]
        ran = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert ran.returncode == 0, ran.stderr
        return json.loads(ran.stdout), ran.stderr

    (plain, _), (tuned, told) = run({}), run({"num_workers": "2"})
    assert {name: each["epochs"] for name, each in tuned.items()} == {
        name: each["epochs"] for name, each in plain.items()
    }
    assert [name for name, each in tuned.items() if each["workers"] == 2] == [
        *("plain", "subset", "unpicklable", "per epoch", "opens lazily", "global generator"),
        "sharded",
    ], told
    assert "its stream does not shard itself" in told
