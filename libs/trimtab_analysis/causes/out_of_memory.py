"""The host or a GPU had no more memory for the job, or the job went over its limit."""

import dataclasses
import re

from trimtab_analysis.causes.cause import Cause
from trimtab_analysis.ending import Ending, Explanation, at, quoted, said_by, who
from trimtab_core.states import CauseName
from trimtab_core.units import format_bytes
from trimtab_protos.trimtab.collector.v1 import Death, MemoryAtEnd

_OF_THE_HOST = re.compile(
    r"^(_Array)?MemoryError\b|^Arrow\w*MemoryError|DefaultCPUAllocator: (can't allocate|not enough)"
    r"|std::bad_alloc|Cannot allocate memory|RESOURCE_EXHAUSTED: Out of memory allocating",
    re.MULTILINE,
)
_OF_A_GPU = re.compile(
    r"^OutOfMemoryError\b"
    r"|\b(CUDA|HIP|XPU|NPU|MPS backend)( error:| failure)?( \d+)? '?out of memory"
    r"|CU(BLAS|DNN|SOLVER|SPARSE)_STATUS_\w*ALLOC\w*_FAILED|CUDA_ERROR_OUT_OF_MEMORY"
    r"|RESOURCE_EXHAUSTED:.{0,200}(memory|allocat)|OOM when allocating",
    re.MULTILINE,
)
# How PyTorch's message gives the GPU's size, and what was free on it.
_SIZE = r"(\d{1,6}(?:\.\d+)?) (\w+)"
_CAPACITY = re.compile(rf"total capac\w+ of {_SIZE} of which {_SIZE} is free")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}
_ADVICE_FOR_THE_HOST = (
    "Hold less at once, as with a smaller batch, fewer loader workers or less prefetching, or "
    "give the job more memory."
)
_ADVICE_FOR_A_GPU = (
    "Use a smaller batch with gradient accumulation, activation checkpointing or mixed "
    "precision, or shard the model."
)


def at_the_end(ending: Ending) -> Explanation | None:
    if ending.stop is not None or (death := ending.first) is None:
        return None
    report, said = ending.report_of(death), said_by(death)
    if death.oom_killed or _OF_THE_HOST.search(said):
        memory = dataclasses.replace(report.host_memory or MemoryAtEnd())
    elif _OF_A_GPU.search(said):
        memory = death.gpu_memory or _of_gpu(said, ending.gpu_peak_bytes)
    else:
        return None
    kind = "GPU" if memory.on_gpu else "host"
    peak = f", at a peak of {format_bytes(memory.peak_bytes)}" if memory.peak_bytes else ""
    how = _how(death, is_over_limit=report.over_limit, limit=memory.limit_bytes)
    limit = f"The {kind} had room for {format_bytes(memory.limit_bytes)}."
    found = ending.explained(
        CauseName.OUT_OF_MEMORY,
        death,
        summary=f"{who(death)} ran out of {kind} memory{at(death.where)}{peak}: {how}.",
        brief=f"out of {kind} memory",
        evidence=[
            limit if memory.limit_bytes and not report.over_limit else "",
            "" if memory.peak_bytes else "The peak was not measured.",
        ],
        advice=_ADVICE_FOR_A_GPU if memory.on_gpu else _ADVICE_FOR_THE_HOST,
    )
    found.failure.memory = memory
    return found


def _how(death: Death, *, is_over_limit: bool, limit: int) -> str:
    if is_over_limit:
        return f"the job went over its --memory of {format_bytes(limit)}, and was killed"
    if death.oom_killed:
        return "the kernel killed it with SIGKILL"
    return quoted(death.raised[-1]) if death.raised else death.last_words


def _of_gpu(said: str, sampled_peak: int) -> MemoryAtEnd:
    memory = MemoryAtEnd(True, sampled_peak)
    if (found := _CAPACITY.search(said)) and {found[2], found[4]} <= _UNITS.keys():
        memory.limit_bytes = round(float(found[1]) * _UNITS[found[2]])
        in_use = memory.limit_bytes - round(float(found[3]) * _UNITS[found[4]])
        memory.peak_bytes = max(sampled_peak, in_use)
    return memory


CAUSE = Cause(CauseName.OUT_OF_MEMORY, is_failure=True)
