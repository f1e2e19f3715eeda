"""Keeps each job's trace switches, and gets every change to the job's ranks.

Start at `api`. It finds the job through `lookup` and saves the change in `store`, which hands it
to the subscribers in `fanout`; `ranks` records which ranks have applied it. `automatic` makes the
changes that no user asks for.
"""
