"""Finds out whether a loader would give the same samples with another number of workers.

It loads a little in a forked child, so the job's own data set, sampler and seeds are not touched.
"""

import builtins
import gc
import hashlib
import io
import json
import multiprocessing
import os
import pickle
import random
import select
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from trimtab.settings.data_state import DataState

_SECONDS = 120.0
_BATCHES = 2
# A stream is read for this long, in chunks. One that ends by then is compared whole.
_STREAM_SECONDS = 1.5
_CHUNK = 16
_MAX_CHUNKS = 2000
_NOT_SHARDED = "its stream does not shard itself, so each worker would repeat the same samples"


class Outcome(NamedTuple):
    # Why the number of workers must stay, as a clause. It is empty if the number may change.
    refusal: str = ""
    # Whether the order of the samples, or the random numbers drawn for them, would differ.
    reorders: bool = False


def rehearse(loader: Any, workers: int) -> Outcome:
    if multiprocessing.current_process().daemon:
        return Outcome("the job runs in a daemonic process, which may not start workers")
    state = DataState(loader.dataset, loader.collate_fn)
    if unshareable := state.unshareable or DataState(*samplers_of(loader)).unshareable:
        return Outcome(f"its data depends on {unshareable}, which workers cannot share")
    if not _is_stream(loader):
        return _in_a_child(lambda: _try_batches(loader))
    # Reading a stream may use it up, as with a queue, so only one that may be sharded is read.
    if not (loader.worker_init_fn or _may_shard(loader.dataset, state)):
        return Outcome(_NOT_SHARDED)
    if loader.drop_last:
        return Outcome("each worker would drop the last samples of its own part of the stream")
    return _in_a_child(lambda: _try_stream(loader, workers))


def samplers_of(loader: Any) -> tuple[object, object]:
    return loader.sampler, loader.batch_sampler


def _is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, sys.modules["torch"].utils.data.IterableDataset)


def _may_shard(dataset: Any, state: DataState) -> bool:
    library = type(dataset).__module__.partition(".")[0]
    return "get_worker_info" in state.names or library in ("datasets", "webdataset", "accelerate")


def _try_batches(loader: Any) -> Outcome:
    indices = iter(loader.sampler if loader.batch_sampler is None else loader.batch_sampler)
    chosen = list(islice(indices, 1))
    sampling, seeds = DataState(*samplers_of(loader), thorough=True), _global_seeds()
    chosen += islice(indices, _BATCHES - 1)
    # Workers run the sampler ahead, so its draws would fall elsewhere among the model's.
    sampler_draws = _global_seeds() != seeds
    if changed := DataState(*samplers_of(loader), thorough=True).changed_since(sampling):
        return Outcome(f"its sampler keeps its place ({changed}), and workers would run it ahead")
    plain = sys.modules["torch"].utils.data.DataLoader(
        loader.dataset,
        collate_fn=loader.collate_fn,
        **(
            {"sampler": chosen, "batch_size": None}
            if loader.batch_sampler is None
            else {"batch_sampler": chosen}
        ),
    )
    refusal, loading_draws = _try_loading(loader, plain)
    return Outcome(refusal, sampler_draws or loading_draws)


def _try_loading(loader: Any, plain: Any) -> Outcome:
    before = DataState(loader.dataset, loader.collate_fn, thorough=True)
    batches = plain._get_iterator()
    seeds = _global_seeds()
    for batch in islice(batches, _BATCHES):
        pickle.dumps(batch)
    drawn = [name for name, seed in _global_seeds().items() if seed != seeds.get(name)]
    after = DataState(loader.dataset, loader.collate_fn, thorough=True)
    if changed := after.changed_since(before):
        return Outcome(f"loading changes {changed}, and each worker would change only its own copy")
    for name, state in after.generators.items():
        if state != before.generators.get(name):
            return Outcome(f"each worker would repeat the random numbers of {name}")
    if drawn and loader.worker_init_fn and _reseeds_alike(loader, drawn):
        return Outcome("its worker_init_fn would repeat the same random numbers in every epoch")
    return Outcome(reorders=bool(drawn))


def _global_seeds() -> dict[str, bytes]:
    states = {"random": random.getstate(), "torch": sys.modules["torch"].get_rng_state().tolist()}
    if numpy := sys.modules.get("numpy"):
        states["numpy"] = numpy.random.get_state()
    return {name: pickle.dumps(state) for name, state in states.items()}


def _reseeds_alike(loader: Any, drawn: Sequence[str]) -> bool:
    """Whether the first worker starts two epochs with the same seeds."""
    loaders = (_with_workers(loader, [0], 1, lambda samples: _global_seeds(), 1) for _ in range(2))
    first, second = (next(each) for each in loaders)
    return any(first[name] == second[name] for name in drawn)


def _with_workers(loader: Any, dataset: Any, workers: int, collate: Any, size: int) -> Any:
    options = {"multiprocessing_context": "fork", "worker_init_fn": loader.worker_init_fn}
    return (
        sys.modules["torch"]
        .utils.data.DataLoader(
            dataset, size, num_workers=workers, collate_fn=collate, **(options if workers else {})
        )
        ._get_iterator()
    )


def _try_stream(loader: Any, workers: int) -> Outcome:
    def read(count: int) -> Any:
        return _with_workers(loader, loader.dataset, count, _digests, _CHUNK)

    plain = sys.modules["torch"].utils.data.DataLoader(loader.dataset, collate_fn=_digests)
    if refusal := _try_loading(loader, plain).refusal:
        return Outcome(refusal)
    whole, deadline = [], time.monotonic() + _STREAM_SECONDS
    has_ended = True
    for chunk in read(0):
        whole.append(chunk)
        if time.monotonic() > deadline or len(whole) >= _MAX_CHUNKS:
            has_ended = False
            break
    expected = Counter(each for chunk in whole for each in chunk)
    for count in {workers, loader.num_workers} - {0}:
        chunks = len(whole) + 2 * count if has_ended else 2 * count
        found = Counter(each for chunk in islice(read(count), chunks) for each in chunk)
        if any(times > max(1, expected[sample]) for sample, times in found.items()):
            return Outcome(_NOT_SHARDED)
        if found != expected if has_ended else not set(whole[0]) <= set(found):
            return Outcome(f"its stream gives other samples with {count} workers than with none")
    return Outcome(reorders=True)


def _digests(samples: Sequence[object]) -> list[bytes]:
    return [hashlib.sha256(pickle.dumps(_plain(each))).digest() for each in samples]


def _plain(value: Any) -> object:
    """A tensor's pickle holds its address and the whole of its storage."""
    if isinstance(value, Mapping):
        return [(key, _plain(item)) for key, item in value.items()]
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def _in_a_child(attempt: Callable[[], Outcome]) -> Outcome:
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            _behave_as_a_worker()
            try:
                outcome = attempt()
            except Exception as error:
                outcome = Outcome(f"loading fails in another process, with {error!r:.200}")
            os.write(writing, json.dumps(outcome).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb", buffering=0) as pipe:
        waiting = select.poll()
        waiting.register(pipe, select.POLLIN)
        answer = pipe.read(2**16) if waiting.poll(_SECONDS * 1000) else b""
    with suppress(ProcessLookupError, ChildProcessError):
        os.killpg(child, signal.SIGKILL)
        os.waitpid(child, 0)
    return Outcome(*json.loads(answer or '["loading hangs or crashes in another process"]'))


def _behave_as_a_worker() -> None:
    """The child's loads are not the job's, so they show neither in its output nor in its logs."""
    os.setpgid(0, 0)
    # The parent's garbage may hold files with unwritten buffers, which must not be flushed twice.
    gc.freeze()
    sys.modules["torch"].set_num_threads(1)
    nowhere, real_open, real_os_open = os.open(os.devnull, os.O_WRONLY), io.open, os.open
    for descriptor in (1, 2):
        os.dup2(nowhere, descriptor)

    def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        return real_open(os.devnull if mode in ("a", "ab", "at") else file, mode, *args, **kwargs)

    def open_descriptor(path: Any, flags: int, *args: Any, **kwargs: Any) -> int:
        return real_os_open(os.devnull if flags & os.O_APPEND else path, flags, *args, **kwargs)

    vars(builtins)["open"] = vars(io)["open"] = open_file
    vars(os)["open"] = open_descriptor
    if logging := sys.modules.get("logging"):
        logging.disable()
