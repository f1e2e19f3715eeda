"""What an experiment is, whoever runs or shows it: its spec, states, workloads and ranking."""
