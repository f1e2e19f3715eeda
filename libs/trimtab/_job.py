"""`trimtab.init` and the `Job` that it returns."""

import json
import operator
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import lru_cache
from threading import get_ident
from typing import SupportsFloat, TypeVar

from trimtab import _lifecycle, signals
from trimtab.probe import spans
from trimtab.probe.blocks import OFF, Block, Checkpoint, Mark
from trimtab.probe.placement import check_arguments
from trimtab.probe.probe import Probe
from trimtab.probe.recorder import Step
from trimtab.probe.spans import Label, Span
from trimtab.signals import Signal
from trimtab_core import phases, switches
from trimtab_core.errors import InvalidInputError
from trimtab_core.trials import LOGGED_PREFIX, TRIAL_VARIABLE

_T = TypeVar("_T")

# The script's own marks outrank those of every integration.
SCRIPT_LEVEL = 100
_WORK = "work"
_MAX_STEP = 2**53
_MAX_NAME = 100
_MAX_NAMES = 128


class Job:
    """One rank of a running job, as `trimtab.init` returns it and as an integration is given it.

    Each method that returns a block is cheap, may be called from any thread, and lets exceptions
    through. Steps should come from one thread at a time, and only that thread's time is accounted
    for. A block inside one of its own kind counts once.
    """

    def __init__(self, probe: Probe, level: int = SCRIPT_LEVEL) -> None:
        self._level = level
        self._follow(probe)

    @property
    def name(self) -> str:
        """NAMESPACE/NAME"""
        return self._probe.placement.job if self._probe.placement else ""

    @property
    def run_id(self) -> str:
        return self._probe.placement.run_id if self._probe.placement else ""

    @property
    def rank(self) -> int:
        return self._probe.placement.rank if self._probe.placement else 0

    @property
    def dropped(self) -> int:
        """How many steps and spans did not fit the buffer."""
        return self._probe.dropped

    @property
    def is_tracing_communication(self) -> bool:
        return self._recorder.communication_on

    def step(
        self, number: int | None = None, *, work: float | None = None
    ) -> AbstractContextManager[None]:
        """One step. Its time is always reported; the switch Step adds a span.

        Steps count from 1. After a resume, give `number` once and counting goes on from there.
        The count never falls, so numbers that begin again with each epoch are passed over.
        `work` is how many samples or tokens the step does, so that more is not taken for slower.
        """
        if number is not None and not 0 <= (number := operator.index(number)) < _MAX_STEP:
            raise InvalidInputError(f"number: {number} must be a step's number, from 0")
        if work is not None and not 0 <= (work := _number(work, _WORK)) < _MAX_STEP:
            raise InvalidInputError(f"work: {work} must be a count of samples or tokens, from 0")
        if not (self._may_mark(phases.STEP) and self._probe.is_active):
            return OFF
        return Step(self._recorder, number, work, self._level)

    def forward(self) -> Block:
        """A forward pass, traced while the switch FP is on."""
        self._recorder.activity += 1
        if self._recorder.forward_on:
            return self._traced_pass(phases.FORWARD, spans.FORWARD)
        return self._forward_mark or Block(self._recorder, phases.FORWARD)

    def inference(self) -> Block:
        """A forward pass of the model in training that trains nothing, and is no evaluation."""
        self._recorder.activity += 1
        if self._recorder.forward_on:
            return self._traced_pass(phases.INFERENCE, spans.FORWARD)
        return Block(self._recorder, phases.INFERENCE)

    def backward(self) -> Block:
        """A backward pass, traced while the switch FP is on."""
        if self._recorder.forward_on:
            return self._traced_pass(phases.BACKWARD, spans.BACKWARD)
        return self._backward_mark or Block(self._recorder, phases.BACKWARD)

    def optimizer(self) -> Block:
        """The update of the weights."""
        return Block(self._recorder, phases.OPTIMIZER)

    def communication(
        self,
        name: str,
        *,
        group: str = "",
        data_type: str = "",
        elements: int = 0,
        on_device: bool = True,
    ) -> Block:
        """A collective such as "all_reduce", traced while CommunicationOperator is on."""
        recorder, name = self._recorder, str(name)
        account = recorder.account
        if phases.COMMUNICATION in account.phase.names and get_ident() == account.thread:
            return OFF
        # Ranks send and receive different numbers of times, so those would spoil a comparison.
        recorder.collectives += not name.endswith(("send", "recv"))
        if not recorder.communication_on:
            return Block(recorder, phases.COMMUNICATION)
        label = Label(switches.COMMUNICATION, _clean(name), False, group, data_type, elements)
        span = recorder.compute_span(label) if on_device else Span(recorder, label)
        return Block(recorder, phases.COMMUNICATION, span)

    def waiting(self, traced_as: Label | None = None) -> Block:
        """A wait for a collective that was begun earlier. With a label, it leaves a span."""
        span = self._recorder.compute_span(traced_as) if traced_as else None
        return Block(self._recorder, phases.COMMUNICATION, span)

    def loading(self, *, traced: bool = True) -> Block:
        """A wait for data, traced while the switch DataLoader is on."""
        recorder = self._recorder
        recorder.activity += 1
        span = Span(recorder, spans.DATA_LOADER) if traced and recorder.data_loader_on else None
        return Block(recorder, phases.LOADING, span)

    def iterate(self, loader: Iterable[_T]) -> Iterator[_T]:
        """Yield the loader's items, each from within `loading`."""
        with self.loading(traced=False):
            items = iter(loader)
        while True:
            waiting = self.loading()
            with waiting:
                try:
                    item = next(items)
                except StopIteration:
                    waiting.discard()
                    return
            yield item
            del item  # Or this batch would stay in memory while the next one loads.

    def evaluation(self) -> Block:
        if not self._may_mark(phases.EVALUATION):
            return OFF
        return Block(self._recorder, phases.EVALUATION)

    def checkpoint(self) -> Block:
        """The saving of a checkpoint. Its time is always reported; SaveCheckpoint adds a span."""
        recorder = self._recorder
        span = Span(recorder, spans.CHECKPOINT) if recorder.checkpoint_on else None
        return Checkpoint(recorder, phases.CHECKPOINT, span)

    def compilation(self) -> Block:
        return Block(self._recorder, phases.COMPILATION)

    def span(self, name: str) -> Block:
        """Any block. A finding in it has this name, and the switch FP traces it."""
        recorder, name = self._recorder, self._known(_clean(str(name)).replace("/", "."))
        span = Span(recorder, Label(switches.FORWARD, name)) if recorder.forward_on else None
        return Block(recorder, phases.SPAN + name, span)

    def spent(self, phase: str, seconds: float) -> None:
        """The time that has just passed was in this phase, for a hook that is told afterwards."""
        if get_ident() == self._recorder.account.thread:
            self._recorder.account.reassign(phase, round(seconds * 1e9))

    def add_work(self, work: float) -> None:
        """Count samples or tokens toward the step under way, or between steps the next one."""
        if self._may_mark(_WORK):
            self._recorder.work += _number(work, _WORK)

    def log(self, **metrics: SupportsFloat) -> None:
        """Report metrics. A search takes these in preference to what the program prints."""
        values = {self._known(_clean(k)): _number(v, k) for k, v in metrics.items()}
        for name, value in values.items():
            self.count(Signal(name, signals.METRIC, "last"), value)
        if TRIAL_VARIABLE in os.environ:
            # Every runner brings a trial's output back, and not every one can be reached otherwise.
            print(f"\n{LOGGED_PREFIX}{json.dumps(values, ensure_ascii=False)}", flush=True)

    def count(self, signal: Signal, value: float) -> None:
        self._recorder.account.count(signal, _number(value, signal.name))

    def debug_mode(
        self, name: str, *, on: bool = True, cure: str = "", modules: tuple[str, ...] = ()
    ) -> None:
        """A mode that slows the job went on or off. Frames of `modules` are its own cost."""
        self._probe.modes.switch(name, on, cure, modules)

    def watch_device(self, is_busy: Callable[[], bool]) -> None:
        """`is_busy` says, from another thread, whether a device still has work queued."""
        self._probe.sampler.is_device_busy = is_busy

    def sample_worker(self) -> None:
        """This process loads data for its parent, which gets its stacks. It is no rank."""
        if self._probe.is_active and self._probe.placement is None:
            from trimtab.probe.worker import WorkerSampler

            self._probe.go_quiet()
            WorkerSampler()

    @contextmanager
    def take_over(self, *kinds: str) -> Iterator[None]:
        """Within this block, lower integrations cannot mark "step", "evaluation" or "work"."""
        takers = [self._probe.takers.setdefault(kind, []) for kind in kinds]
        for levels in takers:
            levels.append(self._level)
        try:
            yield
        finally:
            for levels in takers:
                levels.remove(self._level)

    def is_taken(self, kind: str) -> bool:
        levels = self._probe.takers.get(kind)
        return bool(levels) and max(levels or ()) > self._level

    @contextmanager
    def as_stepping_thread(self) -> Iterator[None]:
        """For a callback on another thread, while the one that makes the steps waits for it."""
        account = self._recorder.account
        stepping, account.thread = account.thread, get_ident()
        try:
            yield
        finally:
            account.thread = stepping

    def finish(self, *, failed: bool = False, timeout: float = _lifecycle.FINISH_SECONDS) -> None:
        """Send what is left, waiting about `timeout` seconds at most. Also runs at exit."""
        _lifecycle.finish(self._probe, failed=failed, seconds=timeout)

    def __enter__(self) -> "Job":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        is_clean = error is None or (isinstance(error, SystemExit) and not error.code)
        self.finish(failed=not is_clean)

    def _follow(self, probe: Probe) -> None:
        self._probe, self._recorder = probe, probe.recorder
        self._names: set[str] = set()
        is_script = self._level == SCRIPT_LEVEL
        self._forward_mark = Mark(probe.recorder, phases.FORWARD) if is_script else None
        self._backward_mark = Mark(probe.recorder, phases.BACKWARD) if is_script else None

    def _may_mark(self, kind: str) -> bool:
        if self._level != SCRIPT_LEVEL:
            return not self.is_taken(kind)
        if SCRIPT_LEVEL not in (levels := self._probe.takers.setdefault(kind, [])):
            levels.append(SCRIPT_LEVEL)
        return True

    def _traced_pass(self, phase: str, label: Label) -> Block:
        return Block(self._recorder, phase, self._recorder.compute_span(label))

    def _known(self, name: str) -> str:
        """The name, or "other" after too many: names that never repeat must not fill the memory."""
        if len(self._names) < _MAX_NAMES:
            self._names.add(name)
        return name if name in self._names else "other"


_current: Job | None = None


def init(
    name: str | None = None,
    *,
    rank: int | None = None,
    world_size: int | None = None,
    auto_trace: bool = True,
) -> Job:
    """Join the run that this process belongs to. Returns at once, whatever the services' state.

    Whatever is not given comes from the environment, and under `trimtab run` the launcher's name
    wins. Until `finish`, every call in a process returns the same job. With `auto_trace=False`
    or TRIMTAB_AUTO_TRACE=off, Trimtab never turns tracing on by itself.
    """
    global _current
    check_arguments(name, rank, world_size)
    probe = _lifecycle.join(name, rank, world_size, auto_trace)
    if _current is None or _current._probe is not probe:
        _current = Job(probe)
    return _current


def job_for_integration(level: int) -> Job:
    """A job that follows this process's probe through forks, `finish` and another `init`."""
    job = Job(_lifecycle.current_probe(), level)
    _lifecycle.followers.append(job._follow)
    return job


def _number(value: SupportsFloat, field: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise InvalidInputError(f"{field}: must be one number ({error})") from None


@lru_cache(maxsize=1024)
def _clean(name: str) -> str:
    return name[:_MAX_NAME].encode(errors="replace").decode()
