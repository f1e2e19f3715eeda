"""brain-service: what jobs used, and what they should ask for next."""
