"""Tells the slowdown that all functions share from that of a few.

Many accounts fit two runs: the machine was slower by some factor, and some functions changed by
themselves. Each account is weighed by how well it fits the ledger, given the noise of timers and
samples, and by how likely it was beforehand. It is likely that few functions changed, that they
gained time, and that the machine changed as the probe's gauge says, or not at all.

So the time of one function says little of the machine, however large it is: the small phases and
the gauge can outvote it. A sleep is expected to take as long on any machine.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from trimtab_analysis.arrays import Floats, Mask
from trimtab_analysis.diff.ledger import Ledger
from trimtab_analysis.diff.machine import UNMOVED, Reading
from trimtab_core import phases

# How far an entry strays from the machine's factor, as a share of its time: at the least, and for
# each unit in the logarithm of the processor's speed, of the wait for a core, and of a step's work.
_UNEVEN = 0.03
_UNEVEN_WITH_SPEED = 0.2
_UNEVEN_WITH_QUEUEING = 0.1
_UNEVEN_IF_ODD = 0.35
_UNEVEN_WITH_WORK = 0.5
# What runs in the interpreter strays together, and by more.
_UNEVEN_IN_PYTHON = 0.5
# An entry with less than this share of a step is brief.
_BRIEF = 0.06
# No entry repeats to within less than this share of a step.
_GRAIN = 0.003
# How far the logarithm of the machine's factor strays from 0 if there is no reading.
_UNGAUGED_ERROR = 0.12
# The chances, beforehand: that the job does not follow the gauge; that something else slowed all
# of it, sleeps too; that one more function changed, as odds; and that it gained time.
_IGNORES_GAUGE = 0.08
_SLOWS_ALL = 0.2
_ONE_MORE = 0.9
_GAINS = 0.75
# The usual size of a change, as a share of a step.
_CHANGE = 0.3
# A phase or a helper that holds this share of the time is everything, and no culprit.
_NEARLY_ALL = 0.85
_MOST_CULPRITS = 8
_FACTORS = 140
_DRAWS = 4000
_SIGNIFICANT = 3.0
_NOTABLE = 0.05


@dataclass(frozen=True)
class Split:
    """The slowdown that is left once the shared one is set apart, and the entries that hold it."""

    rest: float
    interval: tuple[float, float]
    # By entry: the seconds that it gained beyond the shared slowdown, and their covariance.
    gained: Floats
    covariance: Floats
    # The entries that changed by themselves, in the likeliest account, if the rest is notable.
    culprits: Mask

    def stands_out(self, entries: Mask) -> bool:
        error = math.sqrt(max(0.0, self.covariance[entries][:, entries].sum()))
        is_significant = abs(self.gained[entries].sum()) > _SIGNIFICANT * error
        return bool(is_significant or (entries & self.culprits).any())


@dataclass(frozen=True)
class _Account:
    """Some groups of entries changed. The arrays are by the machine's factor."""

    groups: tuple[int, ...]
    log_weights: Floats
    # What the groups gained together, as a share of the new step, and its standard error.
    gains: Floats
    errors: Floats

    @property
    def log_weight(self) -> float:
        return float(np.logaddexp.reduce(self.log_weights))


def split(ledger: Ledger, machine: Reading | None) -> Split:
    model = _Model(ledger, machine)
    accounts = [best := model.account(())]
    # Each round adds one group to the likeliest account, for as long as that is likelier still.
    for _ in range(min(_MOST_CULPRITS, len(model.groups))):
        others = [n for n in range(len(model.groups)) if n not in best.groups]
        longer = [model.account((*best.groups, number)) for number in others]
        accounts += longer
        if np.logaddexp.reduce([each.log_weight for each in longer]) < best.log_weight:
            break
        best = max(longer, key=lambda each: each.log_weight)
    low, rest, high = _quantiles_of_rest(accounts)
    is_in_doubt = machine and abs(math.log(ledger.slowdown) - machine.log) < machine.doubt
    if is_in_doubt and low <= 1 <= high:
        # The machine may account for it all, and the middle tells only what was likely beforehand.
        rest = 1.0
    likeliest = int(best.log_weights.argmax())
    step, gained = ledger.new.seconds.sum(), model.residuals[likeliest].copy()
    culprits = (model.groups[list(best.groups)].sum(axis=0) > 0) & (abs(rest - 1) > _NOTABLE)
    if culprits.any():
        # The timers give what the culprits gained together more closely than their samples do.
        sizes = culprits * (ledger.old.seconds + ledger.new.seconds)
        gained += (best.gains[likeliest] - gained[culprits].sum()) * sizes / (sizes.sum() or 1)
    return Split(rest, (low, high), gained * step, model.covariances[likeliest] * step**2, culprits)


class _Model:
    """Generalised least squares at each factor on a grid. Times are shares of the new step."""

    def __init__(self, ledger: Ledger, machine: Reading | None) -> None:
        step = ledger.new.seconds.sum()
        old, new = ledger.old.seconds / step, ledger.new.seconds / step
        logs, self._log_priors = _factors(ledger.slowdown, machine)
        # The grid comes twice: with sleeps that keep their length, and with all slowed alike.
        computes = np.array([not entry.is_waiting for entry in ledger.entries])
        drifts = np.concatenate([np.outer(logs, computes), np.outer(logs, np.ones(len(old)))])
        self.residuals: Floats = new - old * np.exp(drifts)
        self.covariances = _covariances(ledger, drifts, machine or UNMOVED) / step**2
        self.groups = _groups(ledger)
        directions = self.groups * (old * ledger.slowdown + new + 1e-9)
        sizes = directions.sum(axis=1)
        directions /= sizes[:, None]
        # A change is likelier in what takes more time, so a crowd of tiny entries hides none.
        self._odds: Floats = _ONE_MORE * np.sqrt(sizes) / np.sqrt(sizes).sum()
        precisions = np.linalg.pinv(self.covariances, hermitian=True)
        weighed = np.einsum("fij,fj->fi", precisions, self.residuals)
        misfit = (weighed * self.residuals).sum(axis=1) + np.linalg.slogdet(self.covariances)[1]
        self._log_priors -= misfit / 2
        self._pulls: Floats = weighed @ directions.T
        self._overlaps: Floats = directions @ precisions @ directions.T
        self._size = _CHANGE * max(1.0, 1 / ledger.slowdown)

    def account(self, groups: tuple[int, ...]) -> _Account:
        chosen = np.array(groups, np.int64)
        overlaps, pulls = self._overlaps[:, chosen][:, :, chosen], self._pulls[:, chosen]
        covariances = np.linalg.inv(overlaps + np.eye(len(chosen)) / self._size**2)
        gains = np.einsum("fij,fj->fi", covariances, pulls)
        fit = (gains * pulls).sum(axis=1) + np.linalg.slogdet(covariances / self._size**2)[1]
        chances = np.where(gains > 0, _GAINS, 1 - _GAINS) * 2 * self._odds[chosen]
        return _Account(
            groups,
            self._log_priors + fit / 2 + np.log(chances).sum(axis=1),
            gains.sum(axis=1),
            np.sqrt(np.maximum(covariances.sum(axis=(1, 2)), 0)),
        )


def _covariances(ledger: Ledger, drifts: Floats, machine: Reading) -> Floats:
    """By factor: how far the new run's entries may stray from the old ones times that factor."""
    old, new, factors = ledger.old, ledger.new, np.exp(drifts)
    sizes = np.minimum(old.seconds * factors, new.seconds + old.seconds * factors / 2)
    waits = np.array([entry.is_waiting for entry in ledger.entries])
    speeds = np.where(waits, 0, drifts - machine.queueing)
    # A sleeper waits for a core on waking, and a brief phase may fit within one turn on a core.
    is_odd = waits | (old.seconds < _BRIEF * old.seconds.sum())
    crowding = machine.queueing * np.where(is_odd, _UNEVEN_IF_ODD, _UNEVEN_WITH_QUEUEING)
    # The whole step's wait is known, so an entry that is nearly all of the step cannot stray far.
    crowding = np.hypot(crowding * (1 - old.seconds / old.seconds.sum()), machine.doubt / 2)
    # Some functions' time goes with the steps, and that of others with the work in them.
    work = min(1.0, _UNEVEN_WITH_WORK * abs(math.log(ledger.work_ratio)))
    uneven = np.sqrt(_UNEVEN**2 + (_UNEVEN_WITH_SPEED * speeds) ** 2 + crowding**2 + work**2)
    in_python = np.hypot(_UNEVEN_IN_PYTHON * speeds, machine.neighbour)
    alone = np.eye(len(waits))
    covariances: Floats = (
        new.covariance
        + old.covariance * _outer(factors)
        + _outer(uneven * sizes) * (alone + (ledger.phase_of[:, None] == ledger.phase_of)) / 2
        + _outer(in_python * sizes * ledger.interpreted)
        + alone * (_GRAIN * new.seconds.sum()) ** 2
    )
    return covariances


def _factors(slowdown: float, machine: Reading | None) -> tuple[Floats, Floats]:
    """The logarithms of the factors to try, and of their chances in each half of the grid."""
    known = (0, machine.log if machine else 0, math.log(slowdown))
    logs = np.linspace(min(known) - 0.6, max(known) + 0.6, _FACTORS)
    drift = _density(logs, Reading(0, _UNGAUGED_ERROR))
    if machine is not None:
        drift = (1 - _IGNORES_GAUGE) * _density(logs, machine)
        drift += _IGNORES_GAUGE * _density(logs, UNMOVED)
    chances = (1 - _SLOWS_ALL) * drift, _SLOWS_ALL * _density(logs, Reading(0, 2 * _CHANGE))
    return logs, np.log(np.concatenate(chances))


def _density(logs: Floats, around: Reading) -> Floats:
    """Student's t with four degrees of freedom, less its constant. Its tails rule nothing out."""
    return (1 + ((logs - around.log) / around.error) ** 2 / 4) ** -2.5 / around.error


def _outer(rows: Floats) -> Floats:
    return rows[:, :, None] * rows[:, None, :]


def _groups(ledger: Ledger) -> Mask:
    """The sets of entries that one edit could change: a function, a phase, or the model."""
    members, spanning = defaultdict[object, set[int]](set), defaultdict[object, set[int]](set)
    for number, entry in enumerate(ledger.entries):
        members[entry].add(number)
        members["function", entry.function or entry.phase].add(number)
        spanning["phase", entry.phase].add(number)
        if entry.helper:
            spanning["helper", entry.helper].add(number)
        if phases.FORWARD in entry.phase or phases.BACKWARD in entry.phase:
            members["model"].add(number)
    shares = ledger.old.seconds / ledger.old.seconds.sum()
    groups = [list(each) for each in spanning.values() if shares[list(each)].sum() < _NEARLY_ALL]
    groups += map(list, members.values())
    return np.unique([np.isin(np.arange(len(shares)), each) for each in groups], axis=0)


def _quantiles_of_rest(accounts: list[_Account]) -> list[float]:
    """The middle and the 95% interval over all accounts. The seed keeps a gate repeatable."""
    log_weights, gains, errors = (
        np.concatenate([getattr(each, name) for each in accounts])
        for name in ("log_weights", "gains", "errors")
    )
    weights, chance = np.exp(log_weights - log_weights.max()), np.random.default_rng(0)
    drawn = chance.choice(len(weights), _DRAWS, p=weights / weights.sum())
    gained = np.quantile(chance.normal(gains[drawn], errors[drawn]), (0.025, 0.5, 0.975))
    return [1 / (1 - min(float(each), 0.999)) for each in gained]
