"""Takes in what launchers and ranks report, in `api.py`, and hands it to the other folders."""
