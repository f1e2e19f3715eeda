"""Measures the CPU, memory and GPUs that a tree of processes uses. Start at `tree`."""
