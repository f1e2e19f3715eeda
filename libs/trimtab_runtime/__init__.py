"""What every service is built from: settings, gRPC, the store, the bus and telemetry.

Start at `service.py`. This package is private to Trimtab.
"""
