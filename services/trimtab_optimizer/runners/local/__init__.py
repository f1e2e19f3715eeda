"""The runner whose trials are processes on the service's own machine.

The Docker runner shares `sequence`, `machine`, `ports`, `lines` and `launches.expand`.
"""
