"""When a diagnosis opens (`triggers.py`) and what it concludes, as edits of `state.py`."""
