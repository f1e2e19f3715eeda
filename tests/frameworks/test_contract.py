"""What every integration owes a script that was not edited for Trimtab.

Each script runs twice: on its own, and watched with `--slow`, which makes it call its function
`audit` in every step. A script prints its losses exactly, on lines that begin with "loss".
"""

import re
import subprocess
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.frameworks.environment import PYTHON, VARIABLES
from tests.support.stack import TRIMTAB, free_port
from tests.support.waiting import wait_for
from tests.torch.forking import IMPORT_TORCH, fork_server

SCRIPTS = Path(__file__).with_name("scripts")
ACCELERATE = ("-m", "accelerate.commands.accelerate_cli", "launch", "--cpu", "--num_processes=1")
TORCHRUN = ("-m", "torch.distributed.run", "--master-addr=127.0.0.1", "--master-port={port}")


@dataclass(frozen=True)
class Script:
    name: str
    steps: int = 40
    # The parts of `time` that must have some, and of evaluation and saves the only ones.
    accounted: tuple[str, ...] = ("data", "evaluation", "saves")
    # What goes between the Python and the script.
    launcher: tuple[str, ...] = ()
    ranks: int = 1


CONTRACT = [
    Script("pytorch_loop"),
    Script("pytorch_inference", accounted=("data",)),
    *(
        Script(name, accounted=("saves",), launcher=(*TORCHRUN, "--nproc-per-node=2"), ranks=2)
        for name in ("pytorch_ddp", "pytorch_fsdp2", "pytorch_tensor_parallel")
    ),
    Script("huggingface_trainer"),
    Script("huggingface_predict", accounted=("data",)),
    Script("accelerate_loop", launcher=ACCELERATE),
    Script("lightning_fit"),
    Script("lightning_predict", accounted=("data",)),
    Script("deepspeed_zero", accounted=("evaluation", "saves"), launcher=TORCHRUN),
    Script("jax_training", accounted=("compilation", "evaluation")),
    Script("jax_inference", accounted=()),
]


@dataclass(frozen=True)
class Runs:
    script: Script
    job: str
    plain: subprocess.CompletedProcess
    watched: subprocess.CompletedProcess
    # Where the watched one ran.
    folder: Path


@pytest.fixture(scope="module")
def run_forked():
    """Spares most plain runs their imports. A watched run always starts as a user's does."""
    with fork_server(f"{IMPORT_TORCH}, transformers.trainer", PYTHON, VARIABLES) as run:
        yield run


@pytest.fixture(scope="module", params=CONTRACT, ids=lambda script: script.name)
def runs(request, stack, run_forked, tmp_path_factory):
    script = request.param
    job = f"frameworks/{script.name.replace('_', '-')}"
    file = SCRIPTS / f"{script.name}.py"

    def run(folder, before=(), after=()):
        port = free_port()
        launcher = [word.format(port=port) for word in script.launcher]
        done = subprocess.run(
            [*before, PYTHON, *launcher, file, *after],
            env=stack.environment | VARIABLES,
            cwd=folder,
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    folder = tmp_path_factory.mktemp("plain")
    if script.launcher == ACCELERATE:  # It prints lines of its own.
        plain = run(folder)
    else:
        plain = run_forked(file, ranks=script.ranks if script.launcher else 0, cwd=folder)
    folder = tmp_path_factory.mktemp("watched")
    watched = run(folder, [TRIMTAB, "run", "--name", job, "--"], ["--slow"])
    return Runs(script, job, plain, watched, folder)


@pytest.fixture(scope="module")
def diagnosis(runs, stack):
    return stack.json("diagnose", runs.job, status=None)


def losses(done):
    return sorted(line for line in done.stdout.splitlines() if line.startswith("loss"))


def wording(text):
    """Its lines, in no order and without the times, ports and addresses that differ in each run."""
    return sorted(re.sub(r"0x[0-9a-f]+|\d+", "0", line) for line in text.splitlines())


def test_each_step_counts_once(runs, client):
    script = runs.script
    expected = [(rank, n + 1) for rank in range(script.ranks) for n in range(script.steps)]
    wait_for(lambda: len(list(client.steps(runs.job))) >= len(expected))
    assert sorted((step.rank, step.number) for step in client.steps(runs.job)) == expected


def test_losses_are_the_same_to_the_bit(runs):
    assert losses(runs.plain)
    assert losses(runs.watched) == losses(runs.plain)


def test_the_closing_lines_are_all_that_we_print(runs):
    lines = runs.watched.stderr.splitlines()
    while lines and lines[-1].startswith("trimtab:"):
        lines.pop()
    own = "\n".join(lines)
    assert "trimtab:" not in own
    assert "is not seen" not in runs.watched.stderr
    assert len(lines) == len(runs.plain.stderr.splitlines()), own
    assert wording(runs.watched.stdout) == wording(runs.plain.stdout)


def test_nothing_of_ours_is_saved(runs):
    for file in filter(Path.is_file, runs.folder.rglob("*")):
        contents = [file.read_bytes()]
        if zipfile.is_zipfile(file):
            with zipfile.ZipFile(file) as archive:
                contents = [archive.read(name) for name in archive.namelist()]
        assert not any(re.search(rb"trimtab[._]", each) for each in contents), file


def test_evaluation_and_saves_are_accounted(runs, diagnosis):
    time = diagnosis["time"]
    spent = {part for part, seconds in time.items() if seconds > 0}
    assert {"steps", *runs.script.accounted} <= spent, time
    assert spent & {"evaluation", "saves"} <= set(runs.script.accounted), time


def test_the_first_finding_names_the_slow_function(runs, diagnosis):
    # On a busy machine the job really is short of cores, and that may cost it more.
    findings = [each for each in diagnosis["findings"] if each["cause"] != "host_contention"]
    assert findings, diagnosis
    innermost = findings[0]["where"][0]
    assert innermost["function"] == "audit"
    assert Path(innermost["file"]).name == f"{runs.script.name}.py"
