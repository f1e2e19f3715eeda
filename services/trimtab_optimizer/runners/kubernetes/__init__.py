"""The runner whose trials are the Kubernetes objects that their manifests describe."""
