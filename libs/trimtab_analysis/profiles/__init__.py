"""The whole run of each rank, as times by phase and sampled stacks. Start at `timeline.py`."""
