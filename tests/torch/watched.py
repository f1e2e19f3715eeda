"""Installs the integrations with no service, and shows a script what the probe has recorded."""

from collections import Counter

from trimtab import signals, trace_torch
from trimtab._lifecycle import current_probe
from trimtab_core import switches

probe = current_probe()
recorder = probe.recorder
recorder.on_first_step, recorder.at_boundary = lambda: None, None
recorder.set_switches(frozenset({switches.COMMUNICATION, switches.DATA_LOADER, switches.FORWARD}))
trace_torch()


def _slices():
    return [*recorder.account.closed, recorder.account.so_far()]


def seconds(*names):
    """The time spent inside blocks of all these kinds at once."""
    spent = [each for piece in _slices() for each in piece.spent_ns.items()]
    return sum(ns for path, ns in spent if set(names) <= set(path.split("/"))) / 1e9


def counted(name):
    signal = getattr(signals, name)
    values = [piece.signals[signal] for piece in _slices() if signal in piece.signals]
    return sum(values if signal.combine == "sum" else values[-1:])


def phase():
    return recorder.account.phase.path


def works():
    """One number for each step."""
    return [step[3] for step in recorder.steps]


def spans():
    return Counter(span[0].name for span in recorder.spans)


def modes():
    return {mode["name"]: (mode["first_step"], mode["last_step"]) for mode in probe.modes.all()}
