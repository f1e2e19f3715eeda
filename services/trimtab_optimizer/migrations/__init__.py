"""Brings what an earlier release stored up to date. A module is named for the format it reads."""
