"""Reads Kubernetes-style manifests, whatever their kind."""
