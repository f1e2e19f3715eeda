"""What the SDK, the CLI and the services have in common. Not for use outside Trimtab."""
