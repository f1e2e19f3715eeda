"""Finding the container that gains memory, and the function that adds to it."""

import json
import subprocess
import sys
import textwrap
import threading
import weakref
from types import SimpleNamespace

import pytest

from trimtab.probe.containers import Census, of_callers
from trimtab.probe.memory import GpuMemory
from trimtab_core.growth.holder import Holder
from trimtab_core.growth.uses import uses_of

_DRIVER = """
import json, sys
from trimtab.probe.containers import Census, of_callers

def block():
    return bytearray(2**20)

def twice(step):
    step()
    earlier = Census(of_callers())
    for _ in range(40):
        step()
    print(json.dumps(Census(of_callers()).holder_of(40 * 2**20, earlier)))
"""
SCRIPTS = {
    "_seen": """
        _seen, losses = [], []
        def keep():
            _seen.append({"batch": (block(), 3)})
        def step():
            keep()
            losses.append(0.5)
        twice(step)
    """,
    "Tracker.by_step": """
        class Tracker:
            def __init__(self):
                self.by_step = {}
            def __getattr__(self, name):
                raise SystemExit("the user's code was run")
            def keep(self):
                self.by_step[len(self.by_step)] = block()
        import argparse
        trainer = argparse.Namespace(callbacks=[Tracker()])
        twice(lambda: trainer.callbacks[0].keep())
    """,
    "history": """
        def keep(store):
            store.append(block())
        def main():
            history = []
            twice(lambda: keep(history))
        main()
    """,
    "outputs": """
        def make_hook():
            outputs = []
            def keep():
                outputs.append(block())
            return keep
        hook = make_hook()
        twice(hook)
    """,
}


def uses_of_x(*files):
    return uses_of(Holder("x", "list", 1, False, False, False, list(map(str, files))))


def holder_in(tmp_path, source):
    (script := tmp_path / "train.py").write_text(_DRIVER + textwrap.dedent(source))
    found = json.loads(subprocess.check_output([sys.executable, script]))
    return found and Holder(*found)


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_holder_and_what_adds_to_it(tmp_path, name):
    holder = holder_in(tmp_path, SCRIPTS[name])
    assert (holder.name, holder.items) == (name, 41)
    function, file, line = uses_of(holder).addition
    assert (function, file) == ("keep", str(tmp_path / "train.py"))
    assert "block()" in (tmp_path / "train.py").read_text().splitlines()[line - 1]


def test_a_list_of_figures_is_not_blamed_for_a_leak_elsewhere(tmp_path):
    source = "data, losses = [block()] * 500, []\ntwice(lambda: losses.append(0.5))"
    assert holder_in(tmp_path, source) is None


def test_where_two_functions_add_neither_is_named(tmp_path):
    (script := tmp_path / "a.py").write_text("def f(): x.append(1)\ndef g(): x.append(2)")
    assert uses_of_x(script, tmp_path / "gone.py").addition == ("", "", 0)


@pytest.mark.parametrize(
    ("source", "is_looked_up", "is_emptied"),
    [
        ("x = []\nfor n in r:\n  x += [n]\n  print(x[-1])\nfor each in y: pass", False, False),
        ("x = {}\ndef f(key): x[key].append(1)", False, False),
        ("def f(key): return x.get(key)", True, False),
        ("def f():\n  yield from x\n  x.append(1)", True, False),
        ("for epoch in r:\n  x = []", False, True),
        ("def epoch():\n  x = []\nwhile True: epoch()", False, True),
        ("def make(self): self.x = []\ndef reset(self): self.x = []", False, True),
        ("del x[:-100]", False, True),
    ],
)
def test_caches_and_buffers_show_in_the_source(tmp_path, source, is_looked_up, is_emptied):
    (script := tmp_path / "a.py").write_text(source)
    uses = uses_of_x(script)
    assert (uses.is_looked_up, uses.is_emptied) == (is_looked_up, is_emptied)


def test_a_census_keeps_nothing_alive():
    batch = threading.Event()
    reference = weakref.ref(batch)
    census = Census(of_callers())
    del batch
    assert reference() is None
    assert census.holder_of(1, census) is None


def test_a_census_leaves_a_profiled_functions_variables_and_its_locals_as_they_were():
    def profiled(rate):
        sys.setprofile(lambda *event: Census(of_callers()))
        try:
            abs(rate)
        finally:
            sys.setprofile(None)
        return rate

    def recording(rate):
        settings, model = locals(), object()
        Census(of_callers())
        return settings, model

    assert profiled(0.1) == 0.1
    assert recording(0.1)[0] == {"rate": 0.1}


def test_the_gpus_allocator_is_read_now_and_then(monkeypatch):
    cuda = SimpleNamespace(
        _initialized=True,
        is_initialized=lambda: True,
        current_device=lambda: 1,
        memory_stats=lambda _: {"allocated_bytes.all.current": 5, "allocated_bytes.all.peak": 7},
        get_device_properties=lambda _: SimpleNamespace(total_memory=100),
    )
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    memory = GpuMemory()
    for now in (1, 2, 10**9):
        memory.read_if_due(now)
    cuda.memory_stats = lambda _: {}
    memory.read_if_due(10**10)
    assert list(memory.readings) == [(1, 100, 5, 7), (10**9, 100, 5, 7)]
