"""Sees from outside whether a node stands still, and where. The collector judges if it hangs.

Start at `watch`, which has `node` look at the job while no rank reports progress. A look reads
`processes`, sorts them into `ranks`, and has `movement` compare each with the look before.
"""
