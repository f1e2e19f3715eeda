"""Carries what probes record to the services, and the switches back."""
