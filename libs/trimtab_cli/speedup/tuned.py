"""`trimtab run --tuned`: finds the settings that were proved for this command on this machine."""

import asyncio
import dataclasses
import shlex
from collections.abc import Sequence
from contextlib import closing

from trimtab.settings import check_settings
from trimtab_cli.launch.spec import Launch
from trimtab_cli.notices import tell
from trimtab_cli.speedup import site
from trimtab_core.errors import NotFoundError, TrimtabError
from trimtab_core.growth.limits import host_limit
from trimtab_core.rpc.discovery import OPTIMIZER, find_token
from trimtab_core.rpc.link import Link
from trimtab_core.switches import is_disabled
from trimtab_core.units import format_bytes
from trimtab_experiments.speedups import describe, fits
from trimtab_experiments.states import Reason
from trimtab_present import speedups
from trimtab_protos.trimtab.optimizer import v1 as api

_ANSWER_SECONDS = 10.0


def with_proved_settings(spec: Launch) -> Launch:
    """The launch with its proved settings, or else as it is. Either way it says why."""
    try:
        if not spec.probe or is_disabled():
            raise NotFoundError("the probe is off, and it is what applies the settings")
        here = site.this_site(spec.command)
        experiment = choose(asyncio.run(_speedups_of(spec.job)), spec, here)
        assert experiment.speedup is not None
        proved_at, result = experiment.speedup.site or api.Site(), speedups.result_of(experiment)
        settings = {each.setting: each.to for each in result.changes}
        check_settings(settings, experiment.name)
        _check_memory(result, host_limit(spec.memory_limit_bytes, 0).bytes)
    except (TrimtabError, OSError) as error:
        tell(f"--tuned: {error}. The job runs unchanged.")
        return spec
    edited = " The script has been edited since." * (proved_at.script_digest != here.script_digest)
    tell(
        f"--tuned: applying {describe(settings)}, which ran {result.speedup:.2f} times as fast in "
        f"{experiment.name}.{edited}",
        *(f"{each.setting}: {text}" for each in result.changes if (text := speedups.caveat(each))),
    )
    return dataclasses.replace(spec, settings=settings)


def choose(experiments: Sequence[api.Experiment], spec: Launch, here: api.Site) -> api.Experiment:
    """The latest speedup of a like command and machine. `NotFoundError` says why there is none."""
    cure = "`trimtab speedup` searches for settings"
    if not experiments:
        raise NotFoundError(f"nothing has been proved for {spec.job}; {cure}")
    words = site.for_the_record(spec.command)
    alike = [each for each in experiments if _words(each) == words]
    if not alike:
        other = shlex.join(_words(experiments[0]))
        raise NotFoundError(f"{spec.job} was measured with another command, {other}; {cure}")
    if not (same := [each for each in alike if site.is_same_program(_site(each), here)]):
        raise NotFoundError(
            f"{spec.job} was measured with another script, in {_site(alike[0]).directory}; {cure}"
        )
    machine = site.machine_of(here)
    if not (local := [each for each in same if site.machine_of(_site(each)) == machine]):
        raise NotFoundError(
            f"{spec.job} was measured on another machine, with {site.machine_of(_site(same[0]))}, "
            f"and this has {machine}; {cure}"
        )
    # A search that ran out of time does not undo what an earlier one proved.
    latest = next((each for each in local if each.reason != Reason.TIME_LIMIT), local[0])
    if not speedups.result_of(latest).changes:
        raise NotFoundError(f"{latest.name} proved nothing: {latest.message}")
    return latest


async def _speedups_of(job: str) -> list[api.Experiment]:
    with (
        closing(Link(OPTIMIZER, lambda: find_token("trainer"))) as optimizer,
        optimizer.call(api.SpeedupsStub, timeout=_ANSWER_SECONDS) as stub,
    ):
        return (await stub.list_speedups(api.ListSpeedupsRequest(job))).experiments


def _check_memory(result: api.SpeedupResult, limit_bytes: int) -> None:
    before, after = (
        each.memory_peak_bytes if each else 0 for each in (result.baseline, result.winner)
    )
    if not fits(after, before, limit_bytes):
        raise NotFoundError(
            f"the proved settings need {format_bytes(after)} of memory, which leaves too little "
            f"of this run's {format_bytes(limit_bytes)}"
        )


def _words(experiment: api.Experiment) -> list[str]:
    return experiment.spec.command.words if experiment.spec and experiment.spec.command else []


def _site(experiment: api.Experiment) -> api.Site:
    return (experiment.speedup and experiment.speedup.site) or api.Site()
