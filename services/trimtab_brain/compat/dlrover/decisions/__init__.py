"""The part of DLRover's Brain that needs no store.

A report: `reports` turns it into a change of the run's `record`, which `rendering` shows.
A plan: `requests` reads the request, `stages` picks among the algorithms in `ps` and `workers`,
and `similarity` says which earlier jobs they learn from. `model` has their inputs and outputs.
"""
