"""What an experiment is, for both the optimizer and the CLI.

Start at `spec`, which checks what a user asks for. `states` has the states of experiments and
trials, `ranking` orders trials, and `workload` describes one run to a runner.
"""
