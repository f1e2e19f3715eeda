"""A speedup's result, as text and as JSON."""

import shlex
from typing import Any

from trimtab.settings import SETTINGS
from trimtab_cli.output import say
from trimtab_core.messages import to_plain
from trimtab_core.names import default_namespace
from trimtab_core.terms import TUNE, typed_values
from trimtab_experiments.spec import spec_of
from trimtab_present import speedups, verdicts
from trimtab_present.wording import sentence
from trimtab_protos.trimtab.collector.v1 import Finding
from trimtab_protos.trimtab.optimizer.v1 import Change, Experiment, SpeedupResult


def speedup_json(experiment: Experiment) -> dict[str, Any]:
    result = speedups.result_of(experiment)
    about = {"job": experiment.job, "experiment": experiment.name, "message": experiment.message}
    return {**to_plain(result), "changes": list(map(_change_json, result.changes)), **about}


def _change_json(change: Change) -> dict[str, Any]:
    plain: dict[str, Any] = to_plain(change)
    values = typed_values(TUNE, {"from": plain.pop("before"), "to": plain.pop("to")})
    return {"setting": change.setting, **values, **plain}


def print_speedup(experiment: Experiment) -> None:
    result = speedups.result_of(experiment)
    say(f"{experiment.job}: {experiment.message}.", "bold")
    for line in (*speedups.before_and_after(result), *result.notes):
        say(line)
    if result.started_from:
        say(f"The search began with what {result.started_from} had proved.")
    for change in result.changes:
        say(f"\n{speedups.title(change)}", "bold green")
        for line in filter(None, (change.edit, speedups.caveat(change))):
            say(f"  {line}")
    if result.rejections:
        say("\nNot taken", "bold")
    for rejection in result.rejections:
        say(f"  {rejection.changes}: {rejection.reason}")
    if result.findings:
        say("\nWhat only you can mend", "bold")
    for finding in result.findings:
        say(f"  {' '.join(filter(None, (finding.summary, verdicts.gain(finding))))}")
        say(f"    {' '.join(filter(None, (finding.advice, _on_cures(finding, result))))}")
    if result.changes and (command := spec_of(experiment).command):
        name = experiment.job.removeprefix(f"{default_namespace.get()}/")
        words = ["trimtab", "run", f"--name={name}", "--tuned", "--", *command.words]
        say(f"\nTo run it so with no edit: {shlex.join(words)}")


def _on_cures(finding: Finding, result: SpeedupResult) -> str:
    """Warns of a cure that was refused, or offers one that is tried only when asked for."""
    # A refusal names a setting, and the rejection of a trial names its value too.
    rejected = {each.changes for each in result.rejections}
    tried = {each.setting for each in result.changes}
    tried |= {each.partition("=")[0] for each in rejected}
    for name in (cure.setting for cure in finding.cures):
        if name in rejected:
            return f'Do not change {name} until you have mended what "Not taken" says of it.'
        if name in SETTINGS and name not in tried and not SETTINGS[name].is_default:
            return f"`--try {name}` tries that. Risk: {sentence(SETTINGS[name].risk)}"
    return ""
