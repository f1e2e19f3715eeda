"""The decisions of a search: its space, its next trial, its metrics and its winner."""
