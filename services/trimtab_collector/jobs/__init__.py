"""The record of jobs, runs and members, and of what they report. Start at `registry.py`."""
