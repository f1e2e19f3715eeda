"""Times Python's garbage collections, which stop every thread."""

import gc
from time import perf_counter_ns

from trimtab.probe.account import Account
from trimtab_core import phases

_account: Account | None = None
_started_ns = 0
_outer_mark = ""


def watch_collections(account: Account | None) -> None:
    global _account
    _account = account
    if account is None and on_collection in gc.callbacks:
        gc.callbacks.remove(on_collection)
    elif account is not None and on_collection not in gc.callbacks:
        gc.callbacks.append(on_collection)


def on_collection(moment: str, about: dict[str, int]) -> None:
    global _started_ns, _outer_mark
    # The youngest generation is collected so often, and so fast, that timing it would cost more.
    if not about["generation"] or _account is None:
        return
    if moment == "start":
        _started_ns, _outer_mark = perf_counter_ns(), _account.mark
        _account.mark = phases.COLLECTION
    elif _started_ns:
        _account.reassign(phases.COLLECTION, perf_counter_ns() - _started_ns)
        _started_ns, _account.mark = 0, _outer_mark
