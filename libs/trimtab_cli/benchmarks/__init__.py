"""Shows benchmarks in the terminal."""
