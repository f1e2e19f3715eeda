"""What the tests, the benchmarks and the conformance cases share."""
