"""switch-service: each job's trace switches, their history, and who follows them."""
