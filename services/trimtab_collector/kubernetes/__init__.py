"""Jobs, pods and nodes that the collector finds in a Kubernetes cluster, and their usage."""
