"""What the CLI, the console and reports say, each worded once.

`wording` has figures and times, and `states` their colours. `verdicts`, `trials`, `switches` and
`events` put the services' messages into sentences. `charts` and `pages` make HTML of them.
"""
