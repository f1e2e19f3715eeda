"""The one way in for manifests, whether they come through the API or from the cluster."""
