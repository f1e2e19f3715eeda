"""Reads manifests of any kind. `documents` parses a file, and `fields` checks its values."""
