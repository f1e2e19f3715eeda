"""The `trimtab` command. This package is private; its flags and JSON output are public.

Start at `commands`, which has the flags. Results are printed by `show` and `output`, and a command
with much to do has a folder of its own.
"""
