"""The record of jobs, their runs and members, and the batches that those report."""
