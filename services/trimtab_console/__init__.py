"""trimtab-console: a web client of the four services, which keeps nothing itself."""
