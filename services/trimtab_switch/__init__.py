"""switch-service: each job's trace switches, their history, and who follows them.

Start at `__main__`, then `switches`. The rules are in `decisions`, and ClusterD's API in `compat`.
"""
