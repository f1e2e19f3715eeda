"""Applies manifests and deletes what came of them, for a client or for the cluster."""
