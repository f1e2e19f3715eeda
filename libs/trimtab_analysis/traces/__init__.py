"""Spans of a few steps on every rank: laid out as a `Trace`, and replayed without each suspect."""
