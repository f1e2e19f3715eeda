"""Open-loop HTTP load: the parts of `trimtab load`. See docs/load.md."""
