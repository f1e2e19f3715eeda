"""Where a GPU's time goes in a profiler trace, and why it stands idle.

`activities` holds a rank's events and `steps` finds its steps. `split` divides their time, with the
help of `idle` and `host`. `lanes` then lays the ranks out as the trace that every cause can test.
"""
