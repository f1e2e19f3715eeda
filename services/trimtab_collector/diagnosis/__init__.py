"""Notices that a running job is slow, has it traced, and says why. Start at `detector.py`."""
