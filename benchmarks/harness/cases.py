"""The runs of the benchmark."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.harness.kinds import KINDS
from tests.support.stack import free_port

SCRIPTS = {
    "torch": "train_torch.py",
    "ddp": "train_torch.py",
    "fsdp": "train_torch.py",
    "accelerate": "train_accelerate.py",
    "trainer": "train_trainer.py",
    "lightning": "train_lightning.py",
    "jax": "train_jax.py",
    "infer": "infer.py",
    "numpy": "train_numpy.py",
}
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
    "JAX_PLATFORMS": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}
_MIDWAY = 0.35


def script(job: str) -> str:
    return str(Path(__file__).absolute().parents[1] / "jobs" / SCRIPTS[job])


@dataclass(frozen=True)
class Case:
    job: str
    fault: str = ""
    size: float = 0.0
    """The time added to a step, or 0 where the fault costs what it costs."""
    onset: float = 0.0
    rank: int | None = None
    flags: str = ""
    rivals: int = 0
    function: str | None = None
    """In place of the kind's own."""

    @property
    def world(self) -> int:
        return 2 if self.job in ("ddp", "fsdp") else 1

    def expected(self) -> dict[str, Any]:
        if not self.fault:
            return {"kind": "healthy", "job": self.job}
        kind = KINDS[self.fault]
        return {
            "kind": self.fault,
            "job": self.job,
            "cause": kind.cause,
            "function": kind.function if self.function is None else self.function,
            "world": self.world,
            "rank": self.rank,
            "onset": self.onset,
        }

    def arguments(self, out: Path, seconds: float, seed: int) -> list[str]:
        words = ["--out", out, "--seconds", seconds, "--seed", seed, *self.flags.split()]
        if self.world > 1:
            words += ["--parallel", self.job]
        if self.fault:
            words += ["--fault", self.fault, "--size", self.size, "--onset", self.onset]
        if self.rank is not None:
            words += ["--rank", self.rank]
        return [str(word) for word in words]

    def program(self, python: str) -> list[str]:
        launcher = ""
        if self.world > 1:
            launcher = f"-m torch.distributed.run --nproc-per-node {self.world}"
            launcher += f" --master-addr 127.0.0.1 --master-port {free_port()}"
        elif self.job == "accelerate":
            launcher = "-m accelerate.commands.launch --cpu --num_processes 1"
        return [python, *launcher.split(), script(self.job)]


_CHORES = "--eval-every 60 --save-every 80"
_WORKER = "--workers 1"
_SHORT_EPOCHS = "--epoch-steps 40"
_MANY_OPERATIONS = "--layers 6 --width 48"

_FAULTY = (
    Case("torch", "slow_getitem", 0.16),
    Case("torch", "slow_getitem", 0.5, _MIDWAY, flags=_WORKER),
    Case("ddp", "slow_getitem", 0.3, rank=1),
    Case("lightning", "slow_getitem", 0.4, flags=_WORKER),
    Case("jax", "slow_getitem", 0.3, _MIDWAY),
    Case("torch", "slow_collate", 0.25, flags=_WORKER),
    Case("trainer", "slow_collate", 0.3),
    Case("infer", "slow_collate", 0.25, _MIDWAY),
    Case("torch", "epoch_stall", 0.3, flags=_SHORT_EPOCHS),
    Case("trainer", "epoch_stall", 0.8, flags=f"{_SHORT_EPOCHS} {_WORKER}", function="load_index"),
    Case("torch", "evaluation", 0.6),
    Case("trainer", "evaluation", 1.5, function=""),
    Case("lightning", "evaluation", flags="--eval-every 15", function=""),
    Case("torch", "saves", 0.4),
    Case("ddp", "saves", 0.5, _MIDWAY, rank=0),
    Case("trainer", "saves", 0.4, function=""),
    Case("torch", "weight_average", 0.2, _MIDWAY, flags=_CHORES),
    Case("lightning", "weight_average", 0.25),
    Case("torch", "histograms", 0.16, flags=_CHORES),
    Case("trainer", "histograms", 0.4, _MIDWAY),
    Case("ddp", "histograms", 0.25, rank=0),
    Case("torch", "python_metric", 0.2, flags="--inputs variable"),
    Case("accelerate", "python_metric", 0.3, _MIDWAY),
    Case("fsdp", "python_metric", 0.4, _MIDWAY, rank=1),
    Case("torch", "python_in_forward", 0.3),
    Case("ddp", "python_in_forward", 0.25, _MIDWAY),
    Case("torch", "growing_history", 0.3),
    Case("jax", "growing_history", 0.5),
    Case("torch", "gc_collect"),
    Case("infer", "gc_collect", 0.2),
    Case("fsdp", "gc_collect", 0.5, rank=0),
    Case("torch", "anomaly_detection", flags=_MANY_OPERATIONS),
    Case("torch", "anomaly_detection", onset=_MIDWAY, flags=_MANY_OPERATIONS),
    Case("jax", "new_shapes", 1.0),
    Case("jax", "new_shapes", 0.4, _MIDWAY),
    Case("jax", "jit_in_loop", 0.25),
    Case("infer", "postprocessing", 0.16),
    Case("infer", "postprocessing", 0.75, _MIDWAY),
    Case("infer", "reread_file", 0.35),
    Case("ddp", "larger_batches", 0.5, rank=1),
    Case("ddp", "larger_batches", 0.75, _MIDWAY, rank=0),
    Case("torch", "rival", onset=_MIDWAY, rivals=3),
    Case("ddp", "rival", onset=_MIDWAY, rank=1, flags="--pin", rivals=1),
)

_HEALTHY = (
    Case("torch"),
    Case("torch", flags=_CHORES),
    Case("torch", flags="--eval-every 40"),
    Case("torch", flags="--save-every 25"),
    Case("torch", flags=f"{_CHORES} {_WORKER}"),
    Case("torch", flags="--workers 2 --inputs variable"),
    Case("torch", flags=f"{_CHORES} --inputs variable"),
    Case("torch", flags="--inputs longer"),
    Case("torch", flags=f"{_CHORES} --inputs larger"),
    Case("torch", flags=f"{_WORKER} --inputs ramp"),
    Case("torch", flags=f"{_MANY_OPERATIONS} {_SHORT_EPOCHS}"),
    Case("ddp", flags=_CHORES),
    Case("ddp", flags="--inputs variable"),
    Case("ddp", flags="--inputs longer"),
    Case("fsdp", flags="--eval-every 50 --save-every 70"),
    Case("accelerate", flags=f"{_CHORES} --inputs larger"),
    Case("trainer", flags=_CHORES),
    Case("trainer", flags=f"{_WORKER} --inputs longer"),
    Case("lightning", flags=_CHORES),
    Case("lightning", flags=f"{_WORKER} --inputs variable"),
    Case("jax"),
    Case("jax", flags=_CHORES),
    Case("jax", flags="--save-every 40 --width 192"),
    Case("jax", flags="--inputs larger"),
    Case("infer"),
    Case("infer", flags=f"{_WORKER} --epoch-steps 300"),
    Case("infer", flags="--inputs variable"),
    Case("infer", flags="--inputs longer"),
    Case("infer", flags="--inputs larger"),
    Case("infer", flags="--inputs ramp"),
)

CASES = {
    f"{number:02}-{case.job}-{case.fault.replace('_', '-') or 'healthy'}": case
    for number, case in enumerate((*_FAULTY, *_HEALTHY))
}
