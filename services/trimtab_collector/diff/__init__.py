"""What each run ran with, its summary, and what changed between two runs."""
