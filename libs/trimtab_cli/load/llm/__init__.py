"""Load on a language model's server: `trimtab load --api openai`. Start at `run.py`."""
