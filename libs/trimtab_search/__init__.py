"""Search spaces, samplers and statistics. This is the only package that imports Optuna."""
