"""The API of DLRover's Brain: its reports, its records and its plans."""
