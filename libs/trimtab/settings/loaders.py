"""Follows PyTorch's loaders, for the settings that change them and for a trial's measure.

A loader is changed when it is first iterated. By then Accelerate and Lightning have made their own
copies of it, and the script has finished setting it up.
"""

import functools
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter_ns
from typing import Any

from trimtab.integrations import guarded
from trimtab.integrations._wrapping import intercept
from trimtab.settings.hooks import when_imported
from trimtab.settings.setting import NOWHERE, Handle, Site
from trimtab.settings.trainers import line_to_edit, watch_trainers

# A script that makes loaders without end pays for their checks, and a trial has to count that.
_UNCOUNTED_CHECKS = 4


@dataclass
class Loader:
    """What is known of one DataLoader."""

    site: Site = NOWHERE
    # The batches of an epoch, or 0 if the loader cannot say.
    length: int = 0
    workers: int = 0
    # The batches that its workers load ahead.
    prefetched: int = 0
    is_persistent: bool = False
    epochs: int = 0
    # The batches given in all, and in this epoch.
    batches: int = 0
    position: int = 0
    # How long the first epoch waited for its workers and its first batch.
    start_ns: int = 0
    # These run before each epoch, and as the count of batches reaches each power of two.
    before_epoch: list[Callable[[Any], object]] = field(default_factory=list)
    now_and_then: list[Callable[[], object]] = field(default_factory=list)

    def report(self, handle: Handle, had: object, refusal: str = "", **details: Any) -> None:
        """Reports again as batches are drawn, so that the busiest loader stands for the job."""

        def tell() -> None:
            if refusal:
                handle.refuse(had, refusal, self.site, weight=self.batches)
            else:
                handle.report(had, self.site, weight=self.batches, **details)

        tell()
        self.now_and_then.append(tell)


class _Watcher:
    def __init__(self) -> None:
        self.adjusters: list[Callable[[Any, Loader], object]] = []
        # The loader that gave the latest batch.
        self.latest: Loader | None = None
        # The time that went on Trimtab's own checks of loaders.
        self.checking_ns = 0
        self._checked = 0
        self._loaders: weakref.WeakKeyDictionary[Any, Loader] = weakref.WeakKeyDictionary()
        self._sites: dict[int, Site] = {}

    def hook(self, torch: Any) -> None:
        module = torch.utils.data.dataloader
        intercept(module.DataLoader, "__init__", self._on_new)
        intercept(module.DataLoader, "__iter__", self._on_epoch)
        intercept(module._BaseDataLoaderIter, "__next__", self._on_batch)

    def _on_new(self, original: Any, /, loader: Any, *args: Any, **kwargs: Any) -> None:
        original(loader, *args, **kwargs)
        self._note_site(loader)

    @guarded
    def _note_site(self, loader: Any) -> None:
        """A framework's copy of a loader has the same data set, and takes the first one's line."""
        site, key = line_to_edit(), id(loader.dataset)
        if site.via not in ("", "torch") and key in self._sites:
            site = self._sites[key]
        self._sites[key] = site
        weakref.finalize(loader, self._sites.pop, key, None)
        self._loaders[loader] = Loader(site)

    def _on_epoch(self, original: Any, loader: Any) -> Any:
        known = self._prepare(loader)
        started = perf_counter_ns()
        iterator = original(loader)
        if known is not None:
            known.start_ns = known.start_ns or perf_counter_ns() - started
            self._loaders[iterator] = known
        return iterator

    @guarded
    def _prepare(self, loader: Any) -> Loader:
        known = self._loaders.setdefault(loader, Loader())
        if not known.epochs:
            started = perf_counter_ns()
            # A stream has no length, and says so with either of these.
            with suppress(TypeError, NotImplementedError):
                known.length = len(loader)
            for adjust in self.adjusters:
                adjust(loader, known)
            self._checked += 1
            if self._checked <= _UNCOUNTED_CHECKS:
                self.checking_ns += perf_counter_ns() - started
        known.epochs, known.position = known.epochs + 1, 0
        for check in known.before_epoch:
            check(loader)
        known.workers, known.is_persistent = loader.num_workers, loader.persistent_workers
        known.prefetched = loader.num_workers * (loader.prefetch_factor or 0)
        return known

    def _on_batch(self, original: Any, iterator: Any) -> Any:
        started = perf_counter_ns()
        batch = original(iterator)
        if (known := self._loaders.get(iterator)) is not None:
            self.latest = known
            known.batches, known.position = known.batches + 1, known.position + 1
            if known.batches == 1:
                known.start_ns += perf_counter_ns() - started
            if known.batches.bit_count() == 1:
                self._look_again(known)
        return batch

    @guarded
    def _look_again(self, known: Loader) -> None:
        for check in known.now_and_then:
            check()


@functools.cache
def watch_loaders() -> _Watcher:
    watcher = _Watcher()
    watch_trainers()
    when_imported("torch", watcher.hook)
    return watcher


def for_each_loader(adjust: Callable[[Any, Loader], object]) -> None:
    """Calls `adjust` with each DataLoader and what is known of it, before its first epoch."""
    watch_loaders().adjusters.append(guarded(adjust))
