"""Runs benchmarks on the trial engine, and keeps their logs. The decisions are in `cpe`."""
