"""The caller's side of `trimtab speedup`, and `trimtab run --tuned`. Start at `session.py`."""
