"""Takes in what launchers and ranks report."""
