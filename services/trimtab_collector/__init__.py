"""metrics-collector: the registry of jobs, and their steps, spans and usage."""
