"""`trimtab run`. Start at `launcher`, which runs the `command` with its `reporting` beside it."""
