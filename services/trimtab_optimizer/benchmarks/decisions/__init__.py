"""Which job of a benchmark runs next, and what an edit or a result changes."""
