"""What compose and Kubernetes run before the services: `trimtab-setup`."""
