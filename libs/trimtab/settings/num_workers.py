"""The number of processes in which a DataLoader loads."""

import math
import multiprocessing
from typing import Any

from trimtab.settings.data_state import DataState
from trimtab.settings.hooks import steps_made
from trimtab.settings.loaders import Loader, for_each_loader
from trimtab.settings.rehearsal import rehearse, samplers_of
from trimtab.settings.setting import Effect, Handle, Machine, Observation, Setting
from trimtab.settings.trainers import pass_argument

# Marks a job whose workers would be spawned, and so need a data set that can be pickled.
_FORKED = "fork"
_MOST_WORTH_TRYING = 16


def install(handle: Handle) -> None:
    def adjust(loader: Any, known: Loader) -> None:
        had = loader.num_workers
        wanted = had if handle.wanted is None else int(handle.wanted)
        if handle.wanted is None and steps_made():
            return  # The training loader has been looked at, and this one would only cost time.
        if handle.wanted is not None and wanted == had:
            known.report(handle, had, effect=Effect.NOTHING)
            return
        refusal, reorders = rehearse(loader, 2 if handle.wanted is None else wanted)
        if not had and multiprocessing.get_start_method(allow_none=True) not in (None, _FORKED):
            known.site = known.site._replace(via=known.site.via or _FORKED)
        known.report(handle, had, refusal, effect=None if reorders else Effect.NOTHING)
        if not refusal:
            _Watch(handle, loader, known)
            _set_workers(loader, wanted)

    for_each_loader(adjust)


def _set_workers(loader: Any, count: int) -> None:
    had, loader.num_workers = loader.num_workers, count
    if count and not had:
        loader.prefetch_factor, loader.multiprocessing_context = 2, _FORKED
    elif had and not count:
        loader.prefetch_factor, loader.timeout, loader.multiprocessing_context = None, 0, None
        vars(loader)["persistent_workers"] = False


class _Watch:
    """Looks out for what a rehearsal cannot show, which is what the training loop does later."""

    def __init__(self, handle: Handle, loader: Any, known: Loader) -> None:
        self._handle, self._known, self._had = handle, known, loader.num_workers
        self._roots = (loader.dataset, loader.collate_fn, *samplers_of(loader))
        self._earlier: DataState | None = None
        self._is_refused = False
        known.before_epoch.append(self._before_epoch)
        known.now_and_then.append(self._compare)

    def _before_epoch(self, loader: Any) -> None:
        self._earlier = None
        is_changed = loader.num_workers != self._had
        if is_changed and (unshareable := DataState(*self._roots).unshareable):
            self._refuse(f"its data has come to depend on {unshareable}")
        if is_changed and self._is_refused:
            _set_workers(loader, self._had)

    def _compare(self) -> None:
        """A change between epochs reaches the next epoch's workers, and one within it does not."""
        known = self._known
        # A sampler may count its epochs as it runs out.
        if self._is_refused or 0 < known.length <= known.position + known.prefetched + 1:
            return
        state = DataState(*self._roots)
        if self._earlier and (changed := state.changed_since(self._earlier)):
            self._refuse(f"{changed} changes during an epoch, which workers would not see")
        self._earlier = self._earlier or state

    def _refuse(self, reason: str) -> None:
        self._is_refused = True
        self._handle.refuse(self._had, reason, self._known.site, weight=math.inf)


def propose(had: str, machine: Machine) -> list[int]:
    """Workers that wait for storage need no core, so more than there are cores may be better."""
    cores, now = min(machine.cores_per_rank, _MOST_WORTH_TRYING), int(had)
    if now > 2 * cores:
        return [cores, max(1, cores // 2), 0, 2 * now]
    more = [max(2, cores), 2 * max(2, cores), 4 * max(2, cores), max(1, cores // 2)]
    return [*(count for count in more if count > now), now // 2, 0]


def edit(value: str, seen: Observation) -> str:
    context = f', multiprocessing_context="{_FORKED}"' if seen.via == _FORKED else ""
    argument = f"num_workers={value}"
    return pass_argument(seen, "DataLoader", argument + context, f"dataloader_{argument}")


SETTING = Setting(
    "num_workers",
    "the processes in which a DataLoader loads",
    takes=range(257),
    causes=("data_loader", "host_contention", "gpu_idle"),
    install=install,
    propose=propose,
    edit=edit,
    effect=Effect.RANDOM_ORDER,
)
