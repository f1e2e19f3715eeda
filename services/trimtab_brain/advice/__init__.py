"""Trimtab's own advice, for any recurring job."""
