"""The errors that Trimtab's clients raise. Each crosses gRPC as one status."""

from trimtab_core.errors import (
    AccessDeniedError,
    AlreadyExistsError,
    InvalidInputError,
    LimitExceededError,
    NotFoundError,
    OverloadedError,
    TrimtabError,
    UnauthenticatedError,
    UnavailableError,
    WrongStateError,
)

__all__ = [
    "AccessDeniedError",
    "AlreadyExistsError",
    "InvalidInputError",
    "LimitExceededError",
    "NotFoundError",
    "OverloadedError",
    "TrimtabError",
    "UnauthenticatedError",
    "UnavailableError",
    "WrongStateError",
]
