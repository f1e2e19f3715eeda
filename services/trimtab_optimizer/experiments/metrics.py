"""Reads a run's metrics, and stops a trial early if its intermediate values are poor."""

import math
import statistics
from collections.abc import Mapping, Sequence

from trimtab._shared.terms import watched_metrics
from trimtab._shared.trials import LOGGED_PREFIX
from trimtab_optimizer.engine.plan import Ending
from trimtab_optimizer.engine.runner import TrialFailedError, Usage
from trimtab_optimizer.engine.states import KILLED, SUCCEEDED
from trimtab_optimizer.parsers.pairs import logged_pairs, pair_number, printed_pairs
from trimtab_optimizer.parsers.text import without_colours
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Objective, Trial

EARLY_STOPPED = "EarlyStopped"
METRIC_MISSING = "MetricMissing"

_MAX_METRICS = 64
_EARLIER_TRIALS_NEEDED = 3


class MetricReader:
    """The last value printed counts, unless `job.log` gave one or a result was saved by RPC."""

    def __init__(self, spec: ExperimentSpec, stopper: "MedianStopper | None" = None) -> None:
        self._needed = watched_metrics(spec)
        self._printed: dict[str, str] = {}
        self._logged: set[str] = set()
        self._stopper = stopper

    def read(self, lines: bytes) -> Ending | None:
        if b"=" not in lines and LOGGED_PREFIX.encode() not in lines:
            return None
        output = without_colours(lines)
        logged = logged_pairs(output)
        self._logged.update(
            name for name, _ in logged if name in self._needed or len(self._logged) < _MAX_METRICS
        )
        printed = [pair for pair in printed_pairs(output) if pair[0] not in self._logged]
        for name, text in (*printed, *logged):
            if (
                name in self._needed
                or name in self._printed
                or (len(self._printed) < _MAX_METRICS and pair_number(text) is not None)
            ):
                self._printed[name] = text
            if (
                self._stopper
                and name == self._needed[0]
                and (value := pair_number(text)) is not None
                and (ending := self._stopper.report(value))
            ):
                return ending
        return None

    def metrics(self, saved: Mapping[str, str], usage: Usage) -> dict[str, float]:
        texts, verb = (saved, "saved") if saved else (self._printed, "printed")
        measured = {"wall_seconds": usage.seconds}
        if usage.is_metered:
            measured["cpu_seconds"] = usage.cpu_seconds
            measured["peak_memory_mib"] = usage.memory_peak_bytes / 2**20
        found = {
            name: value for name, text in texts.items() if (value := pair_number(text)) is not None
        }
        for name in self._needed:
            if name in texts and name not in found:
                raise TrialFailedError(
                    "MetricInvalid", f"it {verb} {name}={texts[name][:64]}, not a finite number"
                )
            if name not in found and name not in measured:
                others = f", only {', '.join(list(found)[:8])}" if found else ""
                raise TrialFailedError(METRIC_MISSING, f"it {verb} no {name}=NUMBER{others}")
            found.setdefault(name, measured.get(name, 0.0))
        return found


class MedianStopper:
    """Stops a trial whose best value so far is below the median of finished trials' at that point.

    Values are compared after each of the first reports and then ever more rarely, which keeps a
    trial's stored curve short however often it reports.
    """

    def __init__(self, objective: Objective, trial: Trial, trials: Sequence[Trial]) -> None:
        self._objective = objective
        self._sign = 1 if objective.maximize else -1
        self._trial = trial
        self._trials = trials
        self._reports = 0
        self._next_comparison = 1
        self._best = -math.inf
        trial.curve = []

    def report(self, value: float) -> Ending | None:
        self._reports += 1
        self._best = max(self._best, self._sign * value)
        if self._reports < self._next_comparison:
            return None
        self._next_comparison += 1 + self._reports // 10
        index = len(self._trial.curve)
        self._trial.curve.append(self._sign * self._best)
        # Only where the others went on: stopping at the last report would save nothing.
        others = [
            self._sign * other.curve[index]
            for other in self._trials
            if other.state == SUCCEEDED and not other.broken_limits and len(other.curve) > index + 1
        ]
        if not index or len(others) < _EARLIER_TRIALS_NEEDED:
            return None
        if self._best >= (median := statistics.median(others)):
            return None
        return Ending(
            KILLED,
            EARLY_STOPPED,
            f"after {self._reports} reports its best {self._objective.metric} was "
            f"{self._sign * self._best:.4g}, against a median of {self._sign * median:.4g}",
        )
