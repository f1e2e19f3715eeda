"""What runs inside a job's Python. It uses only the standard library, so any Python can load it.

The thread that makes the steps appends to the `recorder` and keeps the `account` of its time. One
background thread, in `probe`, samples its stack and hands everything to an uplink over `channel`.
"""
