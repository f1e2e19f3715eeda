"""Which run of a job comes next, and what the runs so far prove."""
