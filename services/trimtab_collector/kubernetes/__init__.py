"""The jobs, pods and nodes of a Kubernetes cluster, and their usage. Start at `reconciler.py`."""
