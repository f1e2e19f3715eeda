"""The gRPC server (`rpc.py`) and the HTTP server (`http.py`), and the checks that they share.

`tokens.py` says who may call what, `admission.py` which pods may call without a token, and
`intake.py` how much memory requests may take.
"""
