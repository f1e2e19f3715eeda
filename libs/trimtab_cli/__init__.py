"""The `trimtab` command. This package is private; its flags and JSON output are public."""
