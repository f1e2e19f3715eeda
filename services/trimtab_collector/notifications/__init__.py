"""Tells teams of incidents, at a webhook or in chat.

`incidents` turns events into messages, `queue` keeps one for each destination that should hear,
and `sender` delivers them through `transport`. `decisions` holds their ids and their words.
"""
