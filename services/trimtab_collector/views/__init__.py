"""The jobs and their series as pages show them: searched, paged and thinned. Start at `api.py`."""
