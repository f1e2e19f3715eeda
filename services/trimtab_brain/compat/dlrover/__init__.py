"""The API of DLRover's Brain. Start at `assembly`, then `api`; the rules are in `decisions`."""
