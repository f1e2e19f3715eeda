"""The trainer's side.

The training thread only appends to the `recorder`. A background `agent` does everything else:
it follows the switches through `control`, and sends and writes what was recorded.
"""
