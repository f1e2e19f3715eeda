"""Carries what probes record to the services, and the switches back.

The launcher runs one `server.Uplink` for all the ranks of its node. A rank with no launcher runs
one `in_thread`. Each rank has a `rank.RankLink` in it.
"""
