"""Notices memory that grows steadily. docs/memory.md gives the method.

It runs beside the meter, which has every reading, so the collector hears only of what is found.
Start at `watch.py`.
"""
