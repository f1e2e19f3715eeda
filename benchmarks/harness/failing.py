"""Jobs that crash, hang, leak or are killed, healthy ones that look like them, and the truth."""

import signal
from dataclasses import dataclass, replace
from pathlib import Path

_JOBS = Path(__file__).parent.parent / "jobs/failing"
_UNTIL_STOPPED = "--steps 100000"


@dataclass(frozen=True)
class Failing:
    kind: str
    # "torch", "torchrun", "spawn", "trainer", "lightning", "jax" or "numpy".
    job: str
    # The mishap's name in `benchmarks/jobs/failing`, and the script's other arguments.
    arguments: str
    # The first finding's. A healthy job has no cause, and None is a rank that is not asked for.
    cause: str = ""
    rank: int | None = None
    function: str = ""
    world: int = 1
    memory: str = ""
    # Whether memory_growth must be among the findings, and whether it must come during the run.
    leaks: bool = False
    is_told_live: bool = False
    # What the benchmark sends once the job is under way: to the rank, or else to the launcher.
    sent: signal.Signals | None = None
    under_slurm: bool = False

    @property
    def is_long(self) -> bool:
        return self.cause == "hang" or self.kind == "slow start"

    def command(self, python: str) -> list[str]:
        script = _JOBS / f"with_{'torch' if self.job in ('torchrun', 'spawn') else self.job}.py"
        arguments = [*self.arguments.split(), "--on-rank", str(self.rank or 0)]
        if self.job == "torchrun":
            torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            return [python, *torchrun, f"--nproc-per-node={self.world}", str(script), *arguments]
        return [python, str(script), *arguments, *["--spawn", str(self.world)] * (self.world > 1)]


def _faulty(cause: str, kind: str, job: str, arguments: str, function: str = "") -> Failing:
    """The fault is on the last rank."""
    name, _, world = job.partition(" x")
    ranks = int(world or 1)
    return Failing(kind, name, arguments, cause, ranks - 1, function, ranks)


def _crash(kind: str, job: str, arguments: str, function: str = "") -> Failing:
    return _faulty("crash", kind, job, arguments, function)


def _hang(kind: str, job: str, arguments: str, function: str = "") -> Failing:
    return _faulty("hang", f"hang {kind}", job, arguments, function)


def _signalled(cause: str, kind: str, job: str, sent: signal.Signals) -> Failing:
    case = replace(_faulty(cause, kind, job, f"signal {_UNTIL_STOPPED}"), sent=sent)
    if kind != "stopped from outside":
        return case
    return replace(case, rank=None, under_slurm=cause == "preempted")


def _out_of_memory(job: str, arguments: str, function: str = "", memory: str = "") -> Failing:
    case = _faulty("out_of_memory", "out of memory", job, arguments, function)
    return replace(case, memory=memory, leaks="leak" in arguments)


def _leak(job: str, arguments: str, function: str = "remember_batch") -> Failing:
    case = _faulty("memory_growth", "leak", job, arguments, function)
    return replace(case, leaks=True, is_told_live=True)


def _healthy(kind: str, job: str, arguments: str) -> Failing:
    return replace(_faulty("", kind, job, arguments), rank=None)


_DDP = "torchrun x2"
CASES = {
    "exception-ddp": _crash("exception", _DDP, "exception", "check_labels"),
    "exception-three-ranks": _crash("exception", "torchrun x3", "assertion", "check_loss"),
    "exception-spawn": _crash("exception", "spawn x2", "shapes", "project"),
    "exception-trainer": _crash("exception", "trainer", "shapes", "project"),
    "exception-lightning": _crash("exception", "lightning x2", "exception", "check_labels"),
    "exception-jax": _crash("exception", "jax", "shapes", "predict"),
    "exception-numpy": _crash("exception", "numpy", "assertion", "check_loss"),
    "exit-ddp": _crash("exit status", _DDP, "exit"),
    "worker-exception": _crash("loader worker", "torch", "bad_sample --workers 2", "decode_sample"),
    "worker-exception-ddp": _crash(
        "loader worker", _DDP, "bad_sample --workers 1", "decode_sample"
    ),
    "worker-segfault": _crash(
        "loader worker", "torch", "sample_segfault --workers 1", "read_header"
    ),
    "start-up": _crash("start-up", "torch", "missing_file", "read_config"),
    "start-up-ddp": _crash("start-up", _DDP, "missing_file", "read_config"),
    "segfault-ddp": _crash("native crash", _DDP, "segfault", "read_header"),
    "abort": _crash("native crash", "torch", "abort", "launch_kernel"),
    "sigkill-ddp": _signalled("crash", "killed rank", _DDP, signal.SIGKILL),
    "sigkill-spawn": _signalled("crash", "killed rank", "spawn x2", signal.SIGKILL),
    "sigterm-ddp": _signalled("preempted", "stopped from outside", _DDP, signal.SIGTERM),
    "sigterm-trainer": _signalled("crash", "stopped from outside", "trainer", signal.SIGTERM),
    "oom-burst": _out_of_memory("torch", "burst", memory="1Gi"),
    "oom-allocator-ddp": _out_of_memory(_DDP, "allocator", "attend"),
    "oom-numpy": _out_of_memory("numpy", "memory_error", "build_index"),
    "oom-leak": _out_of_memory("torch", f"fast_leak {_UNTIL_STOPPED}", memory="1400Mi"),
    "leak": _leak("torch", "slow_leak --steps 700"),
    "leak-ddp": _leak(_DDP, "slow_leak --steps 700"),
    "leak-worker": _leak("torch", "sample_leak --steps 700 --workers 1", "keep_for_debugging"),
    "leak-each-epoch": _leak("lightning", "epoch_leak --steps 700 --epoch 50"),
    "leak-jax": _leak("jax", "slow_leak --steps 700"),
    "leak-numpy": _leak("numpy", "slow_leak --steps 700"),
    "hang-collective": _hang("in a collective", _DDP, "queue", "wait_for_upload"),
    "hang-collective-spawn": _hang("in a collective", "spawn x3", "socket", "post_metrics"),
    "hang-polling": _hang("in a collective", _DDP, "polling", "wait_for_marker"),
    "hang-frozen": _signalled("hang", "hang in a collective", _DDP, signal.SIGSTOP),
    "hang-start-up": _hang("at start-up", _DDP, "stale_lock", "acquire_dataset_lock"),
    "hang-rendezvous": _hang("in rendezvous", _DDP, "no_show", "wait_for_marker"),
    "hang-worker": _hang("in a loader worker", "torch", "stuck_sample --workers 2", "post_metrics"),
    "hang-native": _hang("in native code", _DDP, "native", "flush_native_log"),
    "hang-lock-held": _hang("with the lock held", _DDP, "interpreter_lock", "compress_in_c"),
    "hang-trainer": _hang("alone", "trainer", "socket", "post_metrics"),
    "hang-jax": _hang("alone", "jax", "queue", "wait_for_upload"),
    "hang-at-exit": _hang("at exit", _DDP, "at_exit", "wait_for_upload"),
    "healthy-download": _healthy("slow start", _DDP, "download"),
    "healthy-download-alone": _healthy("slow start", "jax", "download"),
    "healthy-compilation": _healthy("slow start", _DDP, "compilation"),
    "healthy-preprocessing": _healthy("slow start", _DDP, "preprocessing"),
    "healthy-cache": _healthy("cache", "torch", "sample_cache --steps 900 --epoch 600"),
    "healthy-cache-worker": _healthy(
        "cache", "lightning", "sample_cache --steps 900 --epoch 600 --workers 1"
    ),
    "healthy-cache-jax": _healthy("cache", "jax", "lru_cache --steps 600"),
    "healthy-sawtooth": _healthy("uneven memory", "torch", "sawtooth --steps 690"),
    "healthy-jumps": _healthy("uneven memory", "trainer", "jumps --steps 500"),
    "healthy-memmap": _healthy("uneven memory", "numpy", "memmap --steps 600"),
}
