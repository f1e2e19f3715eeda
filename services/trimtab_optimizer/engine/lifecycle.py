"""Puts an experiment's private part in the vault, before the record that needs it is written."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace

from trimtab_core.errors import AlreadyExistsError, WrongStateError
from trimtab_experiments.spec import spec_of
from trimtab_optimizer.engine.records import ExperimentRecords
from trimtab_optimizer.private import losses
from trimtab_optimizer.private.parts import Private, marks_in, withhold
from trimtab_protos.trimtab.optimizer.v1 import Caller, Experiment


class Keeping:
    def __init__(self, records: ExperimentRecords) -> None:
        self._records = records
        self._vault = records.vault

    async def masked(self, wanted: Experiment, caller: Caller) -> Experiment:
        """As `submit` would have it recorded."""
        return (await self._split(wanted, caller, await self._records.find(wanted.name)))[0]

    async def submit(
        self,
        wanted: Experiment,
        caller: Caller,
        record: Callable[[Experiment], Awaitable[Experiment]],
    ) -> Experiment:
        """`record` stores the masked experiment, as a new one or as a change to its namesake."""
        stored = await self._records.find(wanted.name)
        masked, private = await self._split(wanted, caller, stored)
        uid = (stored or wanted).uid
        if not private.is_empty:
            await self._vault.put(uid, private)
        try:
            recorded = await record(masked)
        except AlreadyExistsError:
            if stored is None:
                await self._vault.delete(uid)
            raise
        if recorded.uid != uid:
            # Another call created or deleted its namesake meanwhile.
            await self._vault.delete(uid)
            await self._vault.put(recorded.uid, private)
        if losses.is_held(recorded):
            return await self._records.change(recorded.name, losses.release)
        return recorded

    async def supply(self, experiment: Experiment, caller: Caller | None) -> None:
        if await self._records.find_private(experiment):
            return
        if marks_in(spec_of(experiment)) or not (caller and caller.environment):
            raise WrongStateError(f"{experiment.name} cannot go on: {losses.cure(experiment)}")
        directory = await self._records.directory_of(experiment)
        await self._vault.put(experiment.uid, Private(replace(caller, directory=directory)))

    async def _split(
        self, wanted: Experiment, caller: Caller, stored: Experiment | None
    ) -> tuple[Experiment, Private]:
        given = await self._records.find_private(stored) if stored else None
        if given is None:
            given = Private(caller)
        elif wanted.benchmark and stored and stored.benchmark:
            # A benchmark runs as whoever applied it last, and a search as whoever began it.
            given = replace(given, caller=caller)
        return await asyncio.to_thread(withhold, wanted, given, stored)
