"""What it takes to run workloads on one machine, as processes or as containers."""
