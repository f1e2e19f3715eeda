"""The runner whose trials are the Kubernetes objects that their manifests describe.

Start at `runner`. It makes a run's `objects`, lists them in the `inventory`, and leaves the rest
to a `watch`. `backend` also starts the controllers, which are in `trimtab_optimizer.controller`.
"""
