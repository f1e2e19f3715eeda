"""Where trials run. Start at `backend`, which is the interface, and `registry`, which is the table.

`local`, `docker` and `kubernetes` are the runners. `machine` is what the first two share.
"""
