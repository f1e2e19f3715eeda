"""Runs searches on the trial engine."""
