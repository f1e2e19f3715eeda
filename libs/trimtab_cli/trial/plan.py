"""What one trial is asked to do, and what it gives back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import TYPE_CHECKING

from trimtab.settings.setting import Machine, Observation

if TYPE_CHECKING:
    from trimtab_protos.trimtab.collector.v1 import Finding


@dataclass(frozen=True)
class StoppingRule:
    """Times count from the end of the first step, so a long start-up uses none of them."""

    # Stop after exactly this many steps. With 0, the precision and the times decide.
    steps: int = 0
    # If not 0, only these first steps are compared with another trial's evaluations, saves and
    # loss. The rest use up what workers have loaded ahead, for at most `max_seconds`.
    compared_steps: int = 0
    # Stop once the 95% interval of the throughput is within this share of it.
    precision: float = 0.03
    min_seconds: float = 2.0
    max_seconds: float = 20.0
    # Stop early once the job is clearly slower than this many steps a second.
    give_up_below: float = 0.0
    # The limit for the whole trial, start-up included. 0 sets none.
    timeout_seconds: float = 0.0


@dataclass(frozen=True)
class TrialPlan:
    command: Sequence[str]
    settings: Mapping[str, str] = field(default_factory=dict)
    stop: StoppingRule = StoppingRule()
    # Whether to work out `TrialResult.findings`.
    diagnose: bool = False
    # Past this the job is killed. 0 sets no limit.
    memory_limit_bytes: int = 0
    # A folder for compilers' caches, which the trials of one search share. Its owner removes it.
    cache_folder: str = ""
    # False lets the job write its files for real. Trackers are held back even then.
    guard_files: bool = True
    # The steps after which the job ends by itself, if an earlier trial has shown that.
    steps_in_all: int = 0


class Ending(StrEnum):
    # The stopping rule was met.
    STOPPED = "stopped"
    # The job ended by itself, with status 0.
    FINISHED = "finished"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    OUT_OF_MEMORY = "out of memory"


@dataclass(frozen=True)
class Throughput:
    """Start-up and compilation are left out. Evaluation, saves and new epochs are counted."""

    steps_per_second: float
    # Elements of the model's input, or the job's own unit, over all ranks. 0 if none was seen.
    work_per_second: float
    # Half the width of the 95% interval, as a share of either figure. It covers the noise within
    # this run only: two runs also differ by the machine's drift.
    margin: float
    # The steps that were measured, and the time that they took.
    steps: int
    seconds: float
    # Sentences on what the figure could not count, such as an epoch's end that was never reached.
    notes: Sequence[str] = ()


@dataclass(frozen=True)
class TrialResult:
    ending: Ending
    machine: Machine
    # None if the trial cannot be used, and `problem` then says why in a sentence.
    throughput: Throughput | None = None
    problem: str = ""
    exit_code: int = 0
    # All the steps that were made. Give it as `StoppingRule.steps` to measure the same stretch.
    steps: int = 0
    start_up_seconds: float = 0.0
    wall_seconds: float = 0.0
    settings: Mapping[str, Observation] = field(default_factory=dict)
    # Of the whole process tree.
    peak_memory_bytes: int = 0
    # Of the fullest GPU.
    peak_gpu_memory_bytes: int = 0
    # The training loss by the count of steps, from 1. It is empty if no loss was seen.
    losses: Mapping[int, float] = field(default_factory=dict)
    findings: "Sequence[Finding]" = ()
    # The paths whose changes were thrown away, and the trackers that were silenced.
    held_back_files: Sequence[str] = ()
    held_back_trackers: Sequence[str] = ()
    # The end of the job's standard output and error, unmasked.
    output: str = ""
