"""trimtab-console: a web client of the four services, which keeps nothing itself.

Start at `site`, which takes a request past `guard` to `pages`, `actions`, `downloads` or `feed`.
"""
