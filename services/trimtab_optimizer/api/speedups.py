"""The Speedups API: start a search for a job's settings, and read what earlier ones proved."""

from trimtab_optimizer.speedup.lifecycle import SpeedupLifecycle
from trimtab_protos.trimtab.optimizer import v1 as api
from trimtab_runtime.access import Access, allow


class SpeedupsApi(api.SpeedupsBase):
    def __init__(self, speedups: SpeedupLifecycle) -> None:
        self._speedups = speedups

    @allow(Access.MEMBER, "job")
    async def start_speedup(self, message: api.StartSpeedupRequest) -> api.Experiment:
        return await self._speedups.start(message)

    @allow(Access.TRAINER, "job")
    async def find_settings(self, message: api.FindSettingsRequest) -> api.ProvedSettings:
        return await self._speedups.find_settings(message)
