"""What the SDK, the CLI and the services all use. Importing the package itself loads nothing.

Start at `errors.py`, `names.py` and `home.py`. `rpc/` calls a service, `access/` makes credentials
and `usage/` measures processes. `masking.py` hides secrets, and `identity.py` tells which run a
process is part of. Everything here runs on Python 3.10.
"""
