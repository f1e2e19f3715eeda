"""The pages of a job, an experiment and a benchmark, which the console serves and reports save.

Start at `job`: it asks the services through `client`, and returns a `Page` for `render`.
"""
