"""Sentences, tables and charts, the same in the CLI, the console and reports."""
