"""A file for each cause, with its tests, its words, its cures and its declaration, `CAUSE`.

Start at `cause.py`, and then `garbage_collection.py`, a short example. A new cause joins `CAUSES`.
"""

from trimtab_analysis.causes import (
    cancelled,
    checkpoint,
    communication,
    compilation,
    crash,
    data_loader,
    debug_mode,
    evaluation,
    garbage_collection,
    gpu_idle,
    hang,
    host_contention,
    interrupted,
    memory_growth,
    out_of_memory,
    preempted,
    slow_rank,
    stage_imbalance,
    timed_out,
    token_refused,
    unexplained,
    user_code,
    workload_imbalance,
)
from trimtab_analysis.causes.cause import Cause

# In order: each leaves to the later ones the time that it has not accounted for.
CAUSES = [
    preempted.CAUSE,
    timed_out.CAUSE,
    cancelled.CAUSE,
    interrupted.CAUSE,
    token_refused.CAUSE,
    out_of_memory.CAUSE,
    crash.CAUSE,
    hang.CAUSE,
    memory_growth.CAUSE,
    debug_mode.CAUSE,
    compilation.CAUSE,
    data_loader.CAUSE,
    garbage_collection.CAUSE,
    evaluation.CAUSE,
    checkpoint.CAUSE,
    user_code.CAUSE,
    host_contention.CAUSE,
    slow_rank.CAUSE,
    workload_imbalance.CAUSE,
    stage_imbalance.CAUSE,
    communication.CAUSE,
    gpu_idle.CAUSE,
    unexplained.CAUSE,
]


def cause_named(name: str) -> Cause:
    """A stored finding may name a cause that is not registered, which gets the defaults."""
    return next((cause for cause in CAUSES if cause.name == name), Cause(name))
