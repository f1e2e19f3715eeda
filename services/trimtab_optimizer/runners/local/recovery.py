"""The local runs that a later service on this machine can take up.

Each has a folder, with what it was given in `run.json` and the socket of each command's shim.
The folder's name ends with the epoch of the experiment's lease. A new holder of the lease renames
it. After that an earlier holder, which may only have been frozen, can start and end nothing there.
"""

import asyncio
import hashlib
import json
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from trimtab_core.running_trials import SOCKET_SUFFIX
from trimtab_optimizer.runners.local import shim_client
from trimtab_optimizer.runners.machine.allocation import Placement

_DESCRIPTION = "run.json"
_SOCKETS = f"[!.]*{SOCKET_SUFFIX}"


@dataclass(frozen=True)
class HeldRun:
    trial: str
    number: int
    port: int
    placement: Placement


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def epoch(self) -> int:
        return int(self.path.suffix[1:])

    @property
    def is_taken_over(self) -> bool:
        if self.path.exists():
            return False
        others = self.path.parent.glob(f"{self.path.stem}.[0-9]*")
        return any(RunFolder(other).epoch > self.epoch for other in others)

    def socket_of(self, part_key: str) -> Path:
        return self.path / f"{part_key}{SOCKET_SUFFIX}"

    def write(self, run: HeldRun) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        (self.path / _DESCRIPTION).write_text(json.dumps(asdict(run)))

    def read(self) -> HeldRun | None:
        with suppress(OSError, ValueError, TypeError, KeyError):
            stored = json.loads((self.path / _DESCRIPTION).read_bytes())
            return HeldRun(**{**stored, "placement": Placement(**stored["placement"])})
        return None

    def is_running(self) -> bool:
        return any(map(shim_client.is_running, self._sockets()))

    async def can_go_on(self) -> bool:
        kept = [await shim_client.is_recoverable(path) for path in self._sockets()]
        return bool(kept) and all(kept)

    async def remove(self) -> None:
        if self.path.exists():
            await asyncio.gather(*map(shim_client.give_up, self._sockets()))
            await asyncio.to_thread(shutil.rmtree, self.path, ignore_errors=True)

    def _sockets(self) -> list[Path]:
        with suppress(OSError):
            return list(self.path.glob(_SOCKETS))
        return []


class RunFolders:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._epochs: dict[str, int] = {}

    def folder_of(self, experiment_uid: str, trial: str) -> RunFolder:
        digest = hashlib.sha256(trial.encode()).hexdigest()[:16]
        return RunFolder(self._folder / f"{experiment_uid}.{digest}.{self._epochs[experiment_uid]}")

    def placements(self, *, but: Collection[Path]) -> list[Placement]:
        """What the runs of other services hold, such as those that wait to be taken up."""
        others = [folder for folder in self._folders("*") if folder.path not in but]
        return [run.placement for each in others if each.is_running() and (run := each.read())]

    async def keep_only(
        self, experiment_uid: str, trials: Collection[str], epoch: int
    ) -> Mapping[str, int]:
        self._epochs[experiment_uid] = epoch
        kept = {}
        # The latest first: a holder that thawed may have left another of the same trial.
        for found in sorted(self._folders(experiment_uid), key=lambda each: -each.epoch):
            if found.epoch > epoch:
                continue
            ours = RunFolder(found.path.with_suffix(f".{epoch}"))
            try:
                found.path.rename(ours.path)
            except OSError:
                await found.remove()
                continue
            if (run := ours.read()) and run.trial in trials and await ours.can_go_on():
                kept[run.trial] = run.number
            else:
                await ours.remove()
        return kept

    async def forget(self, experiment_uid: str) -> None:
        self._epochs.pop(experiment_uid, None)
        await asyncio.gather(*(folder.remove() for folder in self._folders(experiment_uid)))

    def _folders(self, experiment_uid: str) -> list[RunFolder]:
        with suppress(OSError):
            return [RunFolder(path) for path in self._folder.glob(f"{experiment_uid}.*.[0-9]*")]
        return []
