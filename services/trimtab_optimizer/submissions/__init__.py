"""The one way in for manifests, whether they come through the API or from the cluster.

Start at `applying`. In a cluster, `resources` gives what a client submits one of our `kinds`.
"""
