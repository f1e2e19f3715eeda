"""What the launcher learns of how its command ended.

Start at `evidence`: its `processes` follows every Python, and its `stream` keeps the end of the
command's error output. `report` then makes the message, with `blame` to say who failed first.
"""
