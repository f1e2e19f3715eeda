"""The runner whose trials are processes on the service's own machine. Start at `runner`.

Each command is a `process` under a `shim`, and `recovery` lets the next service take it up.
"""
