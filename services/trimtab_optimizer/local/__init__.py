"""The runner whose trials are processes on the service's own machine."""
