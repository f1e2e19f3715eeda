"""What runs and scores the scripts. It needs no framework, and they never import it."""
