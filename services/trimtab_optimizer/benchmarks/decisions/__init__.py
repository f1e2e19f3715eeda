"""A benchmark's logic, with no store or runner. Start at `job_queue`, which picks the next job.

`changes` and `definitions` handle edits and builds; `comparison` and `gaps` judge regressions.
"""
