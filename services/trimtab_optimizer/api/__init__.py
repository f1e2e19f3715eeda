"""Trimtab's own gRPC APIs."""
