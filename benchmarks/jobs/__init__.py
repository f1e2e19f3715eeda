"""Ordinary training and inference scripts, with faults chosen by a flag."""
