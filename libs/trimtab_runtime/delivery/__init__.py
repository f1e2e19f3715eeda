"""How an event gets from the write that owes it to its handlers, at least once.

Start at `outbox.py`, which carries events from MongoDB to NATS (`bus.py`). `consumer.py` hands
them to a service, and `dead_letters.py` keeps those that can never be handled. `lost_tail.py`
recovers from a power cut, `erasure.py` and `scrubbing.py` remove what must not stay stored, and
`operations.py` is the API that shows dead letters and, through `replay.py`, events.
"""
