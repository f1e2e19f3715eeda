"""Trimtab's own gRPC APIs, one file for each service in protos/trimtab/optimizer."""
