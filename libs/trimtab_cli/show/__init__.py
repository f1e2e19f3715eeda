"""How commands print their results, with a module for each subject.

These load generated code, so a command imports them only when it runs.
"""
