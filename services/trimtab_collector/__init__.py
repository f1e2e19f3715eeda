"""metrics-collector: the record of jobs, their usage, and why they are slow.

Start at `__main__.py`, and follow a report from `ingest/` into `jobs/` and `diagnosis/`.
"""
