"""The gRPC server (`rpc.py`) and the HTTP server (`http.py`).

Both ask `trimtab_runtime.access` who may call what, and `intake.py` how much memory requests may
take.
"""
