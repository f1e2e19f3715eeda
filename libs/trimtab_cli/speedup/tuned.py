"""`trimtab run --tuned`: asks for the settings that were proved for this command and machine."""

import asyncio
import dataclasses
from contextlib import closing

from trimtab.settings import check_settings
from trimtab_cli.launch.spec import Launch
from trimtab_cli.notices import tell
from trimtab_cli.speedup import site
from trimtab_core.errors import TrimtabError, WrongStateError
from trimtab_core.growth.limits import host_limit
from trimtab_core.rpc.discovery import OPTIMIZER, find_token
from trimtab_core.rpc.link import Link
from trimtab_core.switches import is_disabled
from trimtab_core.units import format_bytes
from trimtab_experiments.speedups import describe, fits
from trimtab_present.speedups import caveat
from trimtab_protos.trimtab.optimizer import v1 as api

_ANSWER_SECONDS = 10.0


def with_proved_settings(spec: Launch) -> Launch:
    """The launch with its proved settings, or else as it is. Either way it says why."""
    try:
        if not spec.probe or is_disabled():
            raise WrongStateError("the probe is off, and it is what applies the settings")
        proved = asyncio.run(_ask(spec))
        if not proved.changes:
            raise WrongStateError(proved.why_none)
        settings = {each.setting: each.to for each in proved.changes}
        check_settings(settings, proved.experiment)
        limit = host_limit(spec.memory_limit_bytes, 0).bytes
        if not fits(proved.memory_peak_bytes, proved.baseline_memory_peak_bytes, limit):
            raise WrongStateError(
                f"the proved settings need {format_bytes(proved.memory_peak_bytes)} of memory, "
                f"which leaves too little of this run's {format_bytes(limit)}"
            )
    except (TrimtabError, OSError) as error:
        tell(f"--tuned: {error}. The job runs unchanged.")
        return spec
    tell(
        f"--tuned: applying {describe(settings)}, which ran {proved.speedup:.2f} times as fast in "
        f"{proved.experiment}." + " The script has been edited since." * proved.is_edited,
        *(f"{each.setting}: {text}" for each in proved.changes if (text := caveat(each))),
    )
    return dataclasses.replace(spec, settings=settings)


async def _ask(spec: Launch) -> api.ProvedSettings:
    command = spec.command
    request = api.FindSettingsRequest(
        spec.job, site.for_the_record(command), site.this_site(command)
    )
    with (
        closing(Link(OPTIMIZER, lambda: find_token("trainer"))) as optimizer,
        optimizer.call(api.SpeedupsStub, timeout=_ANSWER_SECONDS) as speedups,
    ):
        return await speedups.find_settings(request)
