"""How a program knows that it is a trial of a search, and reports to it."""

TRIAL_VARIABLE = "TRIMTAB_TRIAL"
# Begins a line of a trial's output that `job.log` wrote. The rest is a JSON object of metrics.
LOGGED_PREFIX = "trimtab-metrics: "
# Set in a trial that Trimtab guards and measures, to a JSON object that `trimtab.trial` reads.
MEASURED_VARIABLE = "TRIMTAB_MEASURED"
# The program that runs such a trial, and the metrics that it reports. The first is work a second,
# or steps where the work is not seen.
SUPERVISOR_MODULE = "trimtab_cli.trial"
STEADY_THROUGHPUT = "steady_throughput"
STEADY_STEPS = "steady_steps_per_second"
TRAINING_LOSS = "training_loss"
# Fewer steps leave none to measure after the warm-up.
LEAST_STEPS = 5
