"""Morphling's and CPE's files: reading them, what they would run, and their status."""
