"""brain-service: what jobs used, and what they should ask for next.

`learning` turns events into `histories`, from which `api` serves what `advice` works out.
"""
