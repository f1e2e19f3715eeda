"""The runner that gives trials their real images, in a Docker engine. Start at `runner`."""
