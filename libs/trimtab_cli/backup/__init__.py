"""Backups of a home: its database as BSON and its files, in one zip archive."""
