"""The whole run of each rank, as exact times by phase and sampled stacks."""
