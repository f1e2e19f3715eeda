"""How a program knows that it is a trial of a search, and reports to it."""

TRIAL_VARIABLE = "TRIMTAB_TRIAL"
# Begins a line of a trial's output that `job.log` wrote. The rest is a JSON object of metrics.
LOGGED_PREFIX = "trimtab-metrics: "
