"""Reports the modes of PyTorch that slow a job down."""

import os
import sys
import traceback
from collections.abc import Callable
from typing import Any

import torch

from trimtab import Job
from trimtab.integrations.pytorch.dynamo import FAILED, arguments, bookkeeping, hook


def watch_anomaly_detection(job: Job, is_compiler_running: Callable[[], bool]) -> None:
    was_on = False

    @bookkeeping
    def report(begun: object, result: Any) -> None:
        nonlocal was_on
        is_on = bool(torch.is_anomaly_enabled())
        # The compiler turns the mode on and off while it traces.
        if is_on != was_on and not is_compiler_running():
            was_on = is_on
            job.debug_mode(
                "anomaly detection",
                on=is_on,
                cure="Turn it off: remove set_detect_anomaly(True) or detect_anomaly().",
                modules=("traceback", "linecache", "torch.fx.traceback"),
            )

    switches = {
        torch.autograd.set_detect_anomaly: ("__init__", "__exit__"),
        torch.autograd.detect_anomaly: ("__enter__", "__exit__"),
    }
    for owner, names in switches.items():
        for name in names:
            hook(name, arguments, report, owner)
    report(None, None)


def watch_profiler(job: Job) -> None:
    is_reported = False

    def report(*, on: bool) -> None:
        nonlocal is_reported
        is_reported = on
        job.debug_mode(
            "torch.profiler",
            on=on,
            cure="Stop the profiler after a few steps, or give it a schedule with repeat=1.",
            modules=("torch.profiler", "torch.autograd.profiler"),
        )

    @bookkeeping
    def started(begun: object, result: Any) -> None:
        if result is not FAILED and not _is_called_by("trimtab.probe.capture"):
            report(on=True)

    @bookkeeping
    def stopped(begun: object, result: Any) -> None:
        if is_reported:
            report(on=False)

    # torch.profiler drives this class, and a schedule calls these only around its active steps.
    profile = torch.autograd.profiler.profile
    hook("_start_trace", arguments, started, profile)
    hook("__exit__", arguments, stopped, profile)


def _is_called_by(module: str) -> bool:
    return any(
        frame.f_globals.get("__name__") == module
        for frame, _ in traceback.walk_stack(sys._getframe())
    )


def report_launch_blocking(job: Job) -> None:
    if os.environ.get("CUDA_LAUNCH_BLOCKING") == "1" and torch.cuda.is_initialized():
        job.debug_mode("CUDA_LAUNCH_BLOCKING=1", cure="Unset CUDA_LAUNCH_BLOCKING.")
