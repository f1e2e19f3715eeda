"""What is running now and what it uses, for people and Prometheus. Start at `api.py`."""
