"""The search for settings that make an unedited job faster. Start at `decisions/search.py`."""
