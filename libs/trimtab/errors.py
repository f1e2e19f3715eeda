"""The errors that Trimtab's clients raise. Each crosses gRPC as one status."""

from trimtab_core.errors import *  # noqa: F403
