"""A client's side of gRPC: finding a service, connecting to it and calling it.

Start at `link.py`.
"""
