"""Reads Morphling's and CPE's manifests, expands them into runs, and writes their status.

Start at `bundle`, which reads a whole file. Nothing here needs a service, so the CLI uses it too.
"""
