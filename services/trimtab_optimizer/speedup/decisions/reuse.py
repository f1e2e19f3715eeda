"""Which of a job's speedups holds for a later run of it.

A trainer's token is enough to ask, so the answers show nothing of a command, a path or a finding.
"""

from collections.abc import Sequence

from trimtab_experiments.spec import spec_of
from trimtab_experiments.states import Reason
from trimtab_protos.trimtab.optimizer import v1 as api

_CURE = "`trimtab speedup` searches for settings"


def proved_for(
    job: str, command: Sequence[str], here: api.Site, experiments: Sequence[api.Experiment]
) -> api.ProvedSettings:
    """`experiments` are the job's, the latest first."""
    left = [each for each in experiments if _speedup(each).result]
    if not left:
        return _none(f"nothing has been proved for {job}; {_CURE}")
    for likeness in range(len(_differences(left[0], command, here))):
        alike = [each for each in left if not _differences(each, command, here)[likeness]]
        if not alike:
            difference = _differences(left[0], command, here)[likeness]
            return _none(f"{job} was measured {difference}, in {left[0].name}; {_CURE}")
        left = alike
    # A search that ran out of time does not undo what an earlier one proved.
    latest = next((each for each in left if each.reason != Reason.TIME_LIMIT), left[0])
    result, site = _speedup(latest).result, _speedup(latest).site or api.Site()
    if not (result and result.changes and result.baseline and result.winner):
        return _none(f"nothing has been proved for {job}: {latest.name} found no gain")
    return api.ProvedSettings(
        experiment=latest.name,
        speedup=result.speedup,
        changes=[api.Change(c.setting, to=c.to, effect=c.effect) for c in result.changes],
        memory_peak_bytes=result.winner.memory_peak_bytes,
        baseline_memory_peak_bytes=result.baseline.memory_peak_bytes,
        is_edited=site.script_digest != here.script_digest,
    )


def _differences(experiment: api.Experiment, command: Sequence[str], here: api.Site) -> list[str]:
    """For each thing that must be alike, how it differs, or else an empty text."""
    then = _speedup(experiment).site or api.Site()
    words = (spec_of(experiment).command or api.Command()).words
    # `python train.py` in another folder is another program, unless the script is the same.
    is_same = then.directory == here.directory or then.script_digest == here.script_digest != ""
    return [
        "with another command" * (words != list(command)),
        "with a command that ran another script, in another folder" * (not is_same),
        "on a machine with other GPUs" * (then.gpus != here.gpus),
        "on a machine with another processor" * (then.processor != here.processor),
        "on a machine with another number of cores" * (then.cores != here.cores),
    ]


def _none(why: str) -> api.ProvedSettings:
    return api.ProvedSettings(why_none=why)


def _speedup(experiment: api.Experiment) -> api.Speedup:
    return experiment.speedup or api.Speedup()
