"""Which of a job's runs show what its next run needs, and how far each is trusted."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter

from trimtab_brain.advice.history import Observation, RoleUse, Use
from trimtab_brain.advice.leaks import Leak, fit_for_sizing, standing_leak
from trimtab_brain.advice.sizing import Peak
from trimtab_core.states import RunState

# A run of another command that used this share of what the command itself did is the same work,
# as with another seed or date. One that used less may be a smoke test.
_SAME_WORK = 0.8
# A run is full-length if it took this share of the longest of the latest runs.
_FULL_LENGTH = 0.1
_LATEST_RUNS = 50
# A run that died below this share of its request did not meet that limit: its machine ran short.
_NEAR_THE_REQUEST = 0.5

_HOST_LEAK = attrgetter("memory_leak_bytes_per_hour")
_GPU_LEAK = attrgetter("gpu_memory_leak_bytes_per_hour")


@dataclass(frozen=True)
class Weighed:
    """What a role's runs show. Each list is oldest first, and is empty if none shows that need."""

    peaks: Sequence[Peak]
    gpu_peaks: Sequence[Peak]
    busy_cores: Sequence[float]
    # True if only runs of other commands have succeeded.
    is_guess: bool
    leak: Leak | None
    gpu_leak: Leak | None


def likely_command(runs: Sequence[Observation]) -> str:
    """That of the latest full-length success or leak, so that smoke tests do not size the job."""
    done = [
        run
        for run in runs
        if run.state == RunState.SUCCEEDED or any(use.leaked for use in run.roles)
    ][-_LATEST_RUNS:]
    least = _FULL_LENGTH * max((run.seconds for run in done), default=0)
    return next((run.command for run in reversed(done) if run.seconds >= least), "")


def weigh(uses: Sequence[Use], command: str) -> Weighed:
    """`uses` are of one role, in the order of their ends. `command` is the next run's digest."""
    # A peak of 0 means that the run ended before it could be read.
    measured = [(run, use) for run, use in uses if _level(run, use)]
    done = _succeeded(measured)
    leak, gpu_leak = (standing_leak(uses, command, rate) for rate in (_HOST_LEAK, _GPU_LEAK))
    on_host = fit_for_sizing(measured, leak, _HOST_LEAK)
    on_gpu = fit_for_sizing(uses, gpu_leak, _GPU_LEAK)

    def trusted(among: Sequence[Use], amount: Callable[[RoleUse], float]) -> list[Use]:
        own = [use for run, use in _succeeded(among) if not run.ran_other_than(command)]
        least = _SAME_WORK * amount(own[-1]) if own else 0
        return [(r, u) for r, u in among if amount(u) >= least or not r.ran_other_than(command)]

    killed = any(_was_killed(run, use) for run, use in on_host)
    peaks = [_peak(run, use) for run, use in trusted(on_host, lambda use: use.memory_peak_bytes)]
    gpu_peaks = [
        Peak(use.gpu_memory_peak_bytes, run.started, run.ended, run.state == RunState.SUCCEEDED)
        for run, use in trusted(on_gpu, lambda use: use.gpu_memory_peak_bytes)
        if use.gpu_memory_peak_bytes
    ]
    return Weighed(
        peaks=peaks if killed or _telling(on_host) else [],
        gpu_peaks=gpu_peaks if _telling(measured) else [],
        busy_cores=[_busy_cores(use) for _, use in trusted(_telling(measured), _busy_cores)],
        is_guess=bool(done) and all(run.ran_other_than(command) for run, _ in done),
        leak=leak,
        gpu_leak=gpu_leak,
    )


def _succeeded(uses: Sequence[Use]) -> list[Use]:
    return [(run, use) for run, use in uses if run.state == RunState.SUCCEEDED]


def _telling(uses: Sequence[Use]) -> list[Use]:
    """A run that failed may never have reached its real work."""
    return _succeeded(uses) or [(run, use) for run, use in uses if run.is_long]


def _busy_cores(use: RoleUse) -> float:
    return max(use.cpu_p95_cores, use.cpu_mean_cores)


def _was_killed(run: Observation, use: RoleUse) -> bool:
    return use.oom_killed or (run.state == RunState.OOM_KILLED and len(run.roles) == 1)


def _peak(run: Observation, use: RoleUse) -> Peak:
    killed = _was_killed(run, use)
    finished = run.state == RunState.SUCCEEDED and not killed
    return Peak(_level(run, use), run.started, run.ended, finished, killed)


def _level(run: Observation, use: RoleUse) -> int:
    """The run's peak; after a kill for lack of memory, the level that it died at."""
    peak, request = use.memory_peak_bytes, use.requested_memory_bytes
    # DLRover's reports are so sparse that the last may be far below the limit that was then met.
    met_its_limit = peak >= _NEAR_THE_REQUEST * request or not (peak and run.job_uid)
    return max(peak, request) if _was_killed(run, use) and met_its_limit else peak
