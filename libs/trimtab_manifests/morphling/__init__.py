"""Morphling's kinds: reading their manifests, expanding their trials, and writing their status."""
