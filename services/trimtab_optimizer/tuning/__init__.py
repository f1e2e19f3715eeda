"""Searches for the best configuration, on the engine.

Start at `decisions/search_plan`, the engine's `Plan` for a search. `lifecycle` starts and resumes
searches, and `history` fetches the earlier ones that a new one learns from.
"""
