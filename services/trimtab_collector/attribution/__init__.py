"""What schedulers say of containers, tasks, experiments and nodes. Start at `mappings.py`."""
