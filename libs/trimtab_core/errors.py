"""The expected failures. Each crosses gRPC as one status, and is public in `trimtab.errors`."""


class TrimtabError(Exception):
    """The base of them all. The message says what went wrong and what to do about it."""


class InvalidInputError(TrimtabError, ValueError):
    """A value is not acceptable. The message names the field."""


class NotFoundError(TrimtabError):
    """There is no such job, run, experiment or trial."""


class AlreadyExistsError(TrimtabError):
    """The name or id is taken."""


class WrongStateError(TrimtabError):
    """The request is sound, but its subject is in no state to take it."""


class UnauthenticatedError(TrimtabError):
    """The token is missing or unknown."""


class AccessDeniedError(TrimtabError):
    """The token does not allow this call."""


class LimitExceededError(TrimtabError):
    """A message is too large, or a subscriber fell too far behind."""


class UnavailableError(TrimtabError):
    """A service, or something it needs, cannot be reached. Trying again later may work."""


class OverloadedError(UnavailableError):
    """A service has more to do than it takes at once. The clients try again by themselves."""
