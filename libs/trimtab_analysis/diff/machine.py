"""How much slower the machine was, by readings that no function of the job can change."""

import math
from typing import NamedTuple

from trimtab_core.states import Fact
from trimtab_protos.trimtab.collector.v1 import RunSummary

# How far a job's own slowdown strays from a reading, in logarithms: at the least, and for each
# unit of the gauge's change. Python slows by more than the gauge does, and matrix code by less.
_LEAST_ERROR = 0.035
_GAUGE_ERROR = 0.4
_QUEUE_ERROR = 0.15
_WIDEST = 5.0


class Reading(NamedTuple):
    """The logarithm of the machine's slowdown, and its standard error."""

    log: float
    error: float


# A GPU hardly drifts, and the host's speed says nothing of it.
UNMOVED = Reading(0.0, _LEAST_ERROR)


def read_machine(old: RunSummary, new: RunSummary) -> Reading | None:
    """None unless both runs were gauged, and in one version of Python, whose `sum` is timed."""
    pythons = {each.setup.get(Fact.PYTHON, "").rpartition(".")[0] for each in (old, new)}
    if not (old.gauge_seconds and new.gauge_seconds) or len(pythons - {""}) > 1:
        return None
    gauge = math.log(new.gauge_seconds / old.gauge_seconds)
    own, others = (
        after - before for before, after in zip(_queueing(old), _queueing(new), strict=True)
    )
    queue = (own + others) / 2
    error = math.hypot(_LEAST_ERROR, _GAUGE_ERROR * gauge, _QUEUE_ERROR * queue, own - queue)
    return Reading(max(-_WIDEST, min(gauge + queue, _WIDEST)), error)


def _queueing(run: RunSummary) -> tuple[float, float]:
    """What waits for a core cost: if only the stepping thread had them, and if all threads did."""
    own = -math.log(max(1 - run.queued_share, 0.01))
    return own, math.log1p(run.queued_share / max(run.on_core_share, 0.01))
