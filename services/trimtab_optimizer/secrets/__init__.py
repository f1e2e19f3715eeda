"""Keeps an experiment's secrets and its caller's environment out of the database and of backups.

Start at `marks`, which takes them out of a spec and puts them back for a trial. `stores` holds
them, and `missing` handles their loss.
"""
