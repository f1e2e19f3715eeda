"""The decisions of a search: its next trial, its metrics and its winner. None uses a driver.

Start at `search_plan`. It gets configurations from `sampling`, results from `metrics`, and the
winner from `confirmation`.
"""
