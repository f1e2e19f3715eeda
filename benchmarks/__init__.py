"""Speed and quality measurements, each beside its baseline: `python -m benchmarks.NAME`."""
