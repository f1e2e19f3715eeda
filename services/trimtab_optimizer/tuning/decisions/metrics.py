"""Reads a run's metrics, and stops a trial early if its intermediate values are poor."""

import math
import statistics
from collections.abc import Mapping, Sequence
from contextlib import suppress

from trimtab_experiments.states import Ending, Reason, State
from trimtab_optimizer.engine.capture import Capture
from trimtab_optimizer.engine.plan import Cutoff
from trimtab_optimizer.engine.runner import TrialFailedError, Usage
from trimtab_optimizer.tuning.decisions import prices
from trimtab_parsers import Labelled, NoResultError, find_parser
from trimtab_parsers.amounts import Amount
from trimtab_parsers.pairs import PrintedMetrics, UnreadableError, amount_of, named_amount
from trimtab_parsers.rejections import rejection
from trimtab_parsers.text import without_colours
from trimtab_parsers.units import NO_UNIT, converted, unit_of
from trimtab_protos.trimtab.optimizer.v1 import ExperimentSpec, Objective, Trial

_MAX_METRICS = 64
_EARLIER_TRIALS_NEEDED = 3
_CLIENT_BOUND = (
    "in the trials with client_bound the load's client was the bottleneck, so their figures "
    "understate the server; their logs give the cure"
)


class SearchUnits:
    """Keeps a search's figures comparable: each metric stays in the first unit that it came in."""

    def __init__(self, spec: ExperimentSpec, trials: Sequence[Trial]) -> None:
        self._bounded = {limit.metric for limit in spec.limits}
        if spec.goal is not None:
            self._bounded.add(spec.objectives[0].metric)
        self.names = {name: unit for trial in trials for name, unit in trial.units.items()}

    def value(self, name: str, amount: Amount) -> float:
        if not amount.value:
            return amount.value
        first = unit_of(self.names.setdefault(name, amount.unit.text)) or NO_UNIT
        if first.base != amount.unit.base:
            problem = "these units cannot be compared; print it in one unit"
        elif first.size != amount.unit.size and name in self._bounded:
            problem = (
                "its limit or goal could mean either; print it in one unit, or read it in "
                f"{first.base} with --parser pairs:{name}"
            )
        else:
            return converted(amount.value, amount.unit, first)
        now, before = (f"in {u.text}" if u.text else "with no unit" for u in (amount.unit, first))
        raise TrialFailedError(
            Reason.UNITS_DIFFER, f"it gave {name} {now}, but earlier {before}, and {problem}"
        )


class MetricReader:
    """A result that was saved by RPC counts first, then `job.log`, and then the output."""

    def __init__(
        self,
        spec: ExperimentSpec,
        trial: Trial,
        units: SearchUnits,
        stopper: "MedianStopper | None" = None,
        cutoff: Cutoff | None = None,
    ) -> None:
        self.cutoff = cutoff
        self._spec = spec
        self._needed = prices.measured_metrics(spec)
        self._stopper = stopper
        self._trial = trial
        self._units = units
        self._parser = spec.command.parser if spec.command else ""
        self._capture = Capture()
        self._printed = PrintedMetrics(self._needed, _MAX_METRICS)
        self._invalid = ""

    def read(self, lines: bytes) -> Ending | None:
        if self._parser:
            self._capture.read(lines)
        output = without_colours(lines)
        self._invalid = rejection(output, self._invalid)
        for found in self._printed.read(output, every_print=self._stopper is not None):
            if self._stopper and found.name == self._needed[0] and (amount := amount_of(found)):
                with suppress(TrialFailedError):
                    if ending := self._stopper.report(self._units.value(found.name, amount)):
                        return ending
        return None

    def metrics(self, saved: Mapping[str, str], usage: Usage) -> dict[str, float]:
        """The finished run's metrics. With a parser this blocks, so keep it off the event loop."""
        if self._invalid:
            raise TrialFailedError(Reason.RUN_INVALID, self._invalid)
        measured = {"wall_seconds": usage.seconds}
        if usage.is_metered:
            measured["cpu_seconds"] = usage.cpu_seconds
            measured["peak_memory_mib"] = usage.memory_peak_bytes / 2**20
        if saved:
            found, lack = self._saved(saved), "it saved no {}=NUMBER"
        elif self._parser:
            found, lack = self._parsed(), "its parser gives no single number named {}"
        else:
            found, lack = self._from_output(), "it printed no {}=NUMBER"
        metrics = {name: amount.in_base_unit() for name, amount in found.items()}
        for name in self._needed:
            if name in found:
                metrics[name] = self._units.value(name, found[name])
            elif name in measured:
                metrics[name] = measured[name]
            else:
                names = list(found)[:8] if saved or self._parser else self._printed.names_like(name)
                others = f", only {', '.join(names)}" if names else ""
                raise TrialFailedError(Reason.METRIC_MISSING, lack.format(name) + others)
        if metrics.get("client_bound"):
            self._note(_CLIENT_BOUND)
        self._trial.units = dict(self._units.names)
        return metrics | prices.priced_metrics(self._spec, self._trial.values, metrics)

    def _note(self, text: str) -> None:
        if text not in self._trial.notes:
            self._trial.notes.append(text)

    def _saved(self, saved: Mapping[str, str]) -> dict[str, Amount]:
        found = {name: each for name, text in saved.items() if (each := named_amount(name, text))}
        for name in self._needed:
            if name in saved and name not in found:
                raise TrialFailedError(
                    Reason.METRIC_INVALID,
                    f"it saved {name}={saved[name][:64]}, not a finite number",
                )
        return found

    def _from_output(self, *, only_logged: bool = False) -> dict[str, Amount]:
        def counts(name: str) -> bool:
            return not only_logged or self._printed.is_logged(name)

        try:
            for name in filter(counts, self._needed):
                self._printed.amount(name)
        except UnreadableError as error:
            raise TrialFailedError(Reason.METRIC_INVALID, f"it printed {error}") from None
        return {name: amount for name, amount in self._printed.amounts().items() if counts(name)}

    def _parsed(self) -> dict[str, Amount]:
        try:
            result = find_parser(self._parser)(self._capture.log())
        except NoResultError as error:
            raise TrialFailedError(Reason.METRIC_MISSING, str(error)) from None
        if result.invalid:
            raise TrialFailedError(Reason.RUN_INVALID, result.invalid)
        for note in filter(None, (*result.notes, self._capture.note())):
            self._note(note)
        found = {result.key: Amount(result.value)}
        for name, value in result.values.items():
            number = value.value if isinstance(value, Labelled) else value
            if isinstance(number, float) and (name in self._needed or len(found) < _MAX_METRICS):
                found.setdefault(name, Amount(number))
        return found | self._from_output(only_logged=True)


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
            if other.state == State.SUCCEEDED
            and not other.broken_limits
            and len(other.curve) > index + 1
        ]
        if not index or len(others) < _EARLIER_TRIALS_NEEDED:
            return None
        if self._best >= (median := statistics.median(others)):
            return None
        return Ending(
            State.KILLED,
            Reason.EARLY_STOPPED,
            f"after {self._reports} reports its best {self._objective.metric} was "
            f"{self._sign * self._best:.4g}, against a median of {self._sign * median:.4g}",
        )
