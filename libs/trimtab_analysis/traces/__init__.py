"""A few steps of every rank, laid out and replayed without each suspect. Start at `trace.py`."""
