"""What trials need and the record omits: the caller's environment, and the secrets in a spec."""
