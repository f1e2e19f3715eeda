"""A parser for each benchmark program whose output we know."""
