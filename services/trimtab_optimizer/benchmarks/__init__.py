"""Runs CPE's benchmarks on the engine, and keeps their raw logs.

Start at `plan`, the engine's `Plan` for a benchmark. `lifecycle` takes users' commands, and
`admission` checks a manifest first. The manifests themselves are read by `trimtab_manifests.cpe`.
"""
