"""The jobs of `benchmarks.speedup`, each with the flags that cure it by hand."""

import itertools
from dataclasses import dataclass
from pathlib import Path

_SCRIPTS = Path(__file__).absolute().parents[1] / "jobs/curable"


@dataclass(frozen=True)
class Job:
    framework: str
    steps: int
    # A later flag overrides an earlier one, so a cure is added to the job's own.
    flags: str = ""
    cure: str = ""
    ranks: int = 1

    def command(self, python: str, change: str = "", steps: int = 0) -> list[str]:
        torchrun = f"-m torch.distributed.run --standalone --nproc-per-node {self.ranks}"
        script = str(_SCRIPTS / f"with_{self.framework}.py")
        flags = f"--steps {steps or self.steps} {self.flags} {change}"
        return [python, *(torchrun.split() if self.ranks > 1 else ()), script, *flags.split()]

    def grid(self) -> list[str]:
        """Every combination of the settings that this script has. A debug mode is only put off."""
        axes = [["--freeze 0", "--freeze 1"]]
        if self.framework != "jax":
            axes += [["--workers 0", "--workers 2", "--workers 6"], ["--threads 1", "--threads 2"]]
        if "--debug" in self.flags:
            axes.append(["--debug 0"])
        return [" ".join(point) for point in itertools.product(*axes)]


JOBS = {
    "torch-decoding": Job("torch", 300, "--data compressed", "--workers 2"),
    "torch-store": Job("torch", 150, "--data remote", "--workers 6"),
    "torch-anomaly": Job("torch", 400, "--debug 1", "--debug 0"),
    "torch-collecting": Job("torch", 200, "--collect", "--freeze 1"),
    "ddp-threads": Job("torch", 100, "--threads 2", "--threads 1", ranks=2),
    "trainer-store": Job("trainer", 150, "--data remote", "--workers 6"),
    "lightning-both": Job("lightning", 120, "--data remote --debug 1", "--workers 6 --debug 0"),
    "jax-no-jit": Job("jax", 200, "--debug 1", "--debug 0"),
    "torch-healthy": Job("torch", 600),
    "ddp-healthy": Job("torch", 400, ranks=2),
    "lightning-healthy": Job("lightning", 500),
    "jax-healthy": Job("jax", 2000),
}
