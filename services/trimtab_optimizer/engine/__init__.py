"""Runs experiments of any kind: a `Plan` says what to run, and a `Runner` runs it.

Read `plan` and `runner` first. The `scheduler` leases each experiment to a `driver`, which starts
an `execution` for each trial. Users' commands come in through `lifecycle`. `records`, `trials` and
`logs` are the stored state.
"""
