"""What jobs held, used and wasted, and which hosts are suspect. Start at `bookkeeper.py`."""
