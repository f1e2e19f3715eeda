"""The optimizer on Kubernetes: trials as pods, and manifests as resources. Start at `assembly`."""
