"""Runs the suite on one machine: `control` starts and stops a `supervisor`."""
