"""The Speedups API: start a search for a job's settings, and read what earlier ones proved."""

from trimtab_core.names import full_name
from trimtab_optimizer.speedup.lifecycle import SpeedupLifecycle
from trimtab_protos.trimtab.optimizer import v1 as api


class SpeedupsApi(api.SpeedupsBase):
    def __init__(self, speedups: SpeedupLifecycle) -> None:
        self._speedups = speedups

    async def start_speedup(self, message: api.StartSpeedupRequest) -> api.Experiment:
        return await self._speedups.start(message)

    async def list_speedups(self, message: api.ListSpeedupsRequest) -> api.ListSpeedupsReply:
        return api.ListSpeedupsReply(await self._speedups.concluded(full_name(message.job)))
