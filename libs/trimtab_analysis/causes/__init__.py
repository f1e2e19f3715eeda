"""A file for each cause, with its tests, its words and its cures.

`in_profiles(run)` yields findings and notes from whole runs. `in_trace(trace, usual)` yields
suspicions from a few traced steps, which a replay then prices.
"""

from trimtab_analysis.causes import (
    checkpoint,
    communication,
    compilation,
    data_loader,
    debug_mode,
    evaluation,
    garbage_collection,
    host_contention,
    slow_rank,
    unexplained,
    user_code,
)

# In order: each leaves to the later ones the time that it has not accounted for.
IN_PROFILES = (
    debug_mode.in_profiles,
    compilation.in_profiles,
    data_loader.in_profiles,
    garbage_collection.in_profiles,
    evaluation.in_profiles,
    checkpoint.in_profiles,
    user_code.in_profiles,
    host_contention.in_profiles,
    slow_rank.in_profiles,
    communication.in_profiles,
    unexplained.in_profiles,
)
IN_TRACE = (
    slow_rank.in_trace,
    data_loader.in_trace,
    checkpoint.in_trace,
    host_contention.in_trace,
    communication.in_trace,
)
