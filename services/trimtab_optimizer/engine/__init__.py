"""A `Plan` says what to run, a `Runner` runs it, and the engine keeps the record."""
