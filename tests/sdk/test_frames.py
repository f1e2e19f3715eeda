"""What the probe makes of a stack."""

import importlib
import json
import sys
from types import SimpleNamespace

import pytest

from trimtab.probe.frames import FrameTable
from trimtab_analysis.profiles.stacks import own_frames
from trimtab_core.frames import Frame


def stack_here():
    table = FrameTable()
    numbers = table.stack(sys._getframe(1))
    frames = [Frame(*each) for each in table.take_new()]
    return tuple(frames[number] for number in numbers)


class Scorer:
    def score(self):
        return next((lambda: [stack_here() for _ in "a"])()[0] for _ in "a")


def test_comprehensions_and_lambdas_count_as_the_function_around_them():
    *_, caller, inner = own_frames(Scorer().score())
    assert (inner.function, inner.name, inner.file) == ("score", "Scorer.score", __file__)
    assert caller.function.startswith("test_comprehensions")


def test_libraries_are_told_from_the_users_code():
    seen = []
    json.dumps(object(), default=lambda _: seen.append(stack_here()))
    libraries = {frame.name: frame.library for frame in seen[0]}
    assert libraries["json.dumps"] == "python"
    assert "_pytest" in libraries.values()


@pytest.mark.parametrize("package", ["trimtab", "trimtab_core", "trimtab_protos"])
def test_our_own_frames_are_never_shown(package):
    file = importlib.import_module(package).__file__
    stack = eval(compile("stack_here()", file, "eval"), {"stack_here": stack_here})
    assert own_frames(stack)[-1].function == "test_our_own_frames_are_never_shown"
    assert file not in {frame.file for frame in stack}


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("call('a (secret', len([1]), key=str(2))", "call"),
        ("tools.more.call(*[1], **{})", "tools.more.call"),
        ("[tools][0].call()", "call"),
        ("(tools.more\n    .call(1))", "call"),
    ],
)
def test_a_compiled_function_is_known_by_the_name_that_calls_it(line, name):
    def call(*arguments, **options):
        table = FrameTable()
        last = table.stack(sys._getframe(1))[-1]
        return table.take_new()[last]

    tools = SimpleNamespace(call=call, more=SimpleNamespace(call=call))
    found = eval(line, {"__name__": "__main__", "call": call, "tools": tools})
    assert (found.name, found.library) == (name, "native")
