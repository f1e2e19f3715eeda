"""The sentences of a speedup's result."""

from pathlib import PurePath

from trimtab.settings import SETTINGS
from trimtab.settings.setting import Effect
from trimtab_core.units import format_bytes
from trimtab_present.wording import figure
from trimtab_protos.trimtab.optimizer.v1 import Change, Experiment, SpeedupResult

_CAVEATS = {
    Effect.RANDOM_ORDER.value: "It changes the order of random numbers, as another seed would.",
    Effect.ROUNDING.value: "It changes the rounding, so results differ in their last digits.",
}


def result_of(experiment: Experiment) -> SpeedupResult:
    """That of a search which has come to no conclusion is no change."""
    return (experiment.speedup and experiment.speedup.result) or SpeedupResult(1.0, [1.0, 1.0])


def title(change: Change) -> str:
    place = change.place
    where = f" ({PurePath(place.file).name}:{place.line})" if place else ""
    return f"{change.setting}: {change.before} -> {change.to}{where}"


def caveat(change: Change) -> str:
    """What it changes besides the speed, if anything."""
    risk = SETTINGS[change.setting].risk if change.setting in SETTINGS else change.risk
    return f"Risk: {risk}" if risk else _CAVEATS.get(change.effect, "")


def before_and_after(result: SpeedupResult) -> list[str]:
    before, after = result.baseline, result.winner
    if not (before and after):
        return []
    lines = [
        f"It makes {figure(after.throughput)} {result.unit} against {figure(before.throughput)}, "
        f"in {format_bytes(after.memory_peak_bytes)} of memory against "
        f"{format_bytes(before.memory_peak_bytes)}. Start-up is left out."
    ]
    if before.loss is not None and after.loss is not None:
        if any(map(caveat, result.changes)):
            lines.append(
                f"After the same steps its loss is {figure(after.loss)} against "
                f"{figure(before.loss)}."
            )
    elif any(each.risk for each in result.changes):
        lines.append("The job's loss was not seen, so check that it still learns.")
    return lines
