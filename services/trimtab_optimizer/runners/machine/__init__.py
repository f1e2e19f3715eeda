"""What the local and Docker runners share, as both use one machine. Start at `sequence`."""
