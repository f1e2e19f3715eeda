"""What the tests, the benchmarks and the conformance cases share."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
