"""Finds the user's own function, file and line that holds some time, and the call beneath it."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import PurePath

from trimtab_analysis.profiles.timeline import Stack
from trimtab_core.frames import NATIVE, Frame

# A function, whichever of its lines is meant.
Function = tuple[str, str]

# A callee is named in place of its caller once it holds this much of the caller's time.
_MOST_OF_IT = 0.5
_NOTABLE_CALL = 0.3
# Users know numpy.lib._function_base_impl.percentile as numpy.percentile.
_PRIVATE_MODULES = re.compile(r"^(\w+)\.(?:[a-z]\w*\.)*_[a-z]\w*\.(?:[a-z_]\w*\.)*")
_PLUMBING = re.compile("__call__|__enter__|__exit__|inner|_?wrap.*|.*wrapper|decorate.*|_use_grad")


@dataclass(frozen=True)
class Location:
    # Innermost first.
    frames: Stack = ()
    library_call: str = ""

    def __str__(self) -> str:
        """Such as "log_norms (train.py:42), calling torch.linalg.norm,", to begin a sentence."""
        if not self.frames:
            return self.library_call
        frame = self.frames[0]
        name = "The script" if frame.function == "<module>" else frame.name
        calling = f", calling {self.library_call}," if self.library_call else ""
        return f"{name} ({PurePath(frame.file).name}:{frame.line}){calling}"

    def __bool__(self) -> bool:
        return bool(self.frames or self.library_call)

    def lead(self, sentence: str) -> str:
        """The sentence, behind this place if there is one."""
        if not self:
            return sentence[0].upper() + sentence[1:]
        return f"{str(self).removesuffix(',')}: {sentence}"


def function_of(frame: Frame) -> Function:
    return frame.name, frame.file


def own_frames(stack: Stack) -> Stack:
    """The user's frames. A comprehension repeats its function's frame, and its line is kept."""
    own = [frame for frame in stack if not frame.library]
    following = [*map(function_of, own[1:]), None]
    return tuple(a for a, b in zip(own, following, strict=False) if function_of(a) != b)


def beneath(stack: Stack) -> Stack:
    """The libraries' frames within the innermost of the user's."""
    last = max((n for n, frame in enumerate(stack, 1) if not frame.library), default=0)
    return stack[last:]


def locate(weighed: Iterable[tuple[Stack, float]], loop: Collection[Function] = ()) -> Location:
    """Follow the heaviest calls down. `loop` are functions through which every step passes."""
    paths = [
        (own_frames(stack), stack, weight) for stack, weight in weighed if stack and weight > 0
    ]
    chain: list[Frame] = []
    while True:
        depth, total = len(chain), sum(weight for *_, weight in paths)
        callees: defaultdict[Function, Counter[Frame]] = defaultdict(Counter)
        for own, _, weight in paths:
            if len(own) > depth:
                callees[function_of(own[depth])][own[depth]] += weight  # type: ignore[assignment]
        lines = max(callees.values(), key=Counter.total, default=None)
        # The loop's functions hold everything, so a smaller share is enough to name a callee.
        is_in_loop = not chain or function_of(chain[-1]) in loop
        if not lines or lines.total() < total * (_NOTABLE_CALL if is_in_loop else _MOST_OF_IT):
            break
        chain.append(lines.most_common(1)[0][0])
        paths = [path for path in paths if path[0][depth : depth + 1] and path[0][depth] in lines]
    on_the_line = [(s, w) for own, s, w in paths if own[-1:] == tuple(chain[-1:])]
    return Location(tuple(reversed(chain)), _main_call(on_the_line, loop))


def library_call(stack: Stack, loop: Collection[Function]) -> str:
    """What the innermost of the user's frames calls, past wrappers and a trainer's own loop."""
    telling = (
        frame.name
        for frame in beneath(stack)
        if frame.library == NATIVE
        or not (function_of(frame) in loop or _PLUMBING.fullmatch(frame.function))
    )
    return _PRIVATE_MODULES.sub(r"\1.", next(telling, ""))


def _main_call(weighed: list[tuple[Stack, float]], loop: Collection[Function]) -> str:
    calls: Counter[str] = Counter()
    for stack, weight in weighed:
        calls[library_call(stack, loop)] += weight  # type: ignore[assignment]
    name, weight = calls.most_common(1)[0] if calls else ("", 0)
    return name if weight >= _NOTABLE_CALL * calls.total() else ""
