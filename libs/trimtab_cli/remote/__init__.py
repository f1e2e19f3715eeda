"""Reaching services that compose or Kubernetes runs."""
