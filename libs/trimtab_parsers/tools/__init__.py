"""A parser for each benchmark program whose output we know.

A parser is a function from a cleaned log to a `Result`, listed in `registry.BUILT_IN`.
"""
