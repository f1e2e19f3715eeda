"""What the console and reports share: the pages of a job, an experiment and a benchmark."""
