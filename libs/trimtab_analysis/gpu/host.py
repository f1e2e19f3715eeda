"""What the host was doing at given moments, as a sampling profiler would have seen it."""

import re
import sys
from collections import Counter
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from trimtab_analysis.arrays import Floats, Ints
from trimtab_analysis.gpu.activities import Activities, Activity, Events, Role
from trimtab_analysis.gpu.steps import STEP_MARK
from trimtab_analysis.profiles.stacks import own_frames
from trimtab_analysis.profiles.timeline import Stack
from trimtab_core.frames import NATIVE, Frame

# The line is that on which the function begins.
_FUNCTION = re.compile(r"^(.+)\((\d{1,9})\): (.+)$")
_BUILT_IN = re.compile(r"^<built-in (?:function|method) (\w+)(?: of (\w+) object)?")
# The profiler cuts `site-packages` from its paths, so a library is known only by its name.
_LIBRARIES = sys.stdlib_module_names | {
    *("torch", "torchvision", "torchaudio", "torchdata", "torchmetrics", "torchrec", "triton"),
    *("transformers", "diffusers", "accelerate", "datasets", "tokenizers", "peft", "trl", "timm"),
    *("lightning", "pytorch_lightning", "lightning_fabric", "lightning_utilities", "deepspeed"),
    *("megatron", "apex", "transformer_engine", "flash_attn", "xformers", "vllm", "sglang", "ray"),
    *("numpy", "scipy", "pandas", "sklearn", "PIL", "cv2", "einops", "tqdm", "wandb", "trimtab"),
}
_LAUNCH = re.compile("launch|submit", re.IGNORECASE)
_AUTOGRAD = "autograd::engine::evaluate_function: "
_UNTRACED = "code that only ProfilerActivity.CPU would show"
# No program nests its calls deeper, so events that do are not nested but overlap.
_DEEPEST = 1000
# This bounds the memory that looking them up takes.
_EVENTS_AT_ONCE = 2**18


class Sample(NamedTuple):
    operation: str
    # Outermost first. Empty unless the trace was taken with `with_stack=True`.
    stack: Stack


def sample(activities: Activities, moments: Floats, threads: Sequence[set[int]]) -> list[Sample]:
    """The moments are in order, and each has the threads to look at."""
    under_way: list[list[int]] = [[] for _ in moments]
    for events in activities.host, activities.calls:
        _add_enclosing(events, moments, set().union(*threads), under_way)
    known = activities.host.activities
    has_operators = any(each.role is Role.OPERATOR for each in known)
    otherwise = "code between operators" if has_operators else _UNTRACED

    @cache
    def described(enclosing: tuple[int, ...]) -> Sample:
        own = [known[each] for each in enclosing]
        frames = (_frame(each.name) for each in own if each.role is Role.PYTHON)
        return Sample(_operation(own, otherwise), tuple(filter(None, frames)))

    return [
        described(tuple(each for each in enclosing if known[each].track in wanted))
        for enclosing, wanted in zip(under_way, threads, strict=True)
    ]


def functions(samples: Sequence[Sample]) -> Counter[str]:
    """Counts the samples by the innermost function that is the user's own."""
    innermost = (frame for each in samples for frame in own_frames(each.stack)[-1:])
    return Counter(f"{f.function} ({PurePath(f.file).name}:{f.line})" for f in innermost)


def most_common(samples: Sequence[Sample]) -> str:
    """Such as "aten::item (cudaStreamSynchronize), in log (train.py:12)"; empty for no samples."""
    if not samples:
        return ""
    ((operation, _),) = Counter(each.operation for each in samples).most_common(1)
    within = functions([each for each in samples if each.operation == operation]).most_common(1)
    return ", in ".join([operation, *(name for name, _ in within)])


def _add_enclosing(
    events: Events, moments: Floats, threads: set[int], under_way: list[list[int]]
) -> None:
    """Adds to each moment's list the activities of the events that hold it, outermost first."""
    is_wanted = events.where(lambda a: a.track in threads and a.role is not Role.DEVICE_MARK)

    def held(rows: Ints) -> tuple[Ints, Ints]:
        """For each event, the range of the moments that it holds."""
        start = events.start[rows]
        first, stop = np.searchsorted(moments, (start, start + events.duration[rows]))
        return first, stop

    holding = [np.empty(0, np.int64)]
    for offset in range(0, len(events), _EVENTS_AT_ONCE):
        rows = offset + np.flatnonzero(is_wanted[offset : offset + _EVENTS_AT_ONCE])
        holding.append(rows[np.less(*held(rows))])
    rows = np.concatenate(holding)[: _DEEPEST * len(moments)]
    rows = rows[np.lexsort((-events.duration[rows], events.start[rows]))]
    first, stop = held(rows)
    kept = np.cumsum(stop - first) <= _DEEPEST * len(moments)
    columns = events.activity[rows[kept]], first[kept], stop[kept]
    for activity, low, high in np.transpose(columns).tolist():
        for enclosing in under_way[low:high]:
            enclosing.append(activity)


def _operation(enclosing: list[Activity], otherwise: str) -> str:
    """The operator as the program called it, with any call in it that is more than a launch."""
    operators, blocks, calls = (
        [each.name for each in enclosing if each.role is role and not STEP_MARK.match(each.name)]
        for role in (Role.OPERATOR, Role.ANNOTATION, Role.CALL)
    )
    qualified = next((name.removeprefix(_AUTOGRAD) for name in operators if "::" in name), "")
    if operator := qualified or "".join(operators[-1:]):
        return f"{operator} ({calls[0]})" if calls and not _LAUNCH.search(calls[0]) else operator
    if calls:
        return calls[0]
    return f"{otherwise}, in {blocks[-1]}" if blocks else otherwise


@lru_cache(4096)
def _frame(name: str) -> Frame | None:
    if native := _BUILT_IN.match(name):
        owner = f"{native[2]}." if native[2] not in (None, "type", "PyCapsule") else ""
        return Frame(native[1], "", 0, NATIVE, owner + native[1])
    # Comprehensions and lambdas count as the function around them.
    if not (found := _FUNCTION.match(name)) or name.endswith(("comp>", "<genexpr>", "<lambda>")):
        return None
    file, line, function = found.groups()
    module = re.split("(?:site|dist)-packages/|/lib/python3[.\\d]*/", file)[-1]
    package = module.partition("/")[0].removesuffix(".py")
    # Code that is frozen or generated has a name in angle brackets, or lies in Inductor's cache.
    if package in _LIBRARIES or module != file or file[0] == "<" or "torchinductor" in file:
        dotted = module.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
        return Frame(function, file, int(line), package or NATIVE, f"{dotted}.{function}")
    return Frame(function, file, int(line), "", function)
