"""The parts of `trimtab load`. See docs/load.md."""
