"""Makes MongoDB's one user.

A server that demands logins and has no user yet lets a client on its own loopback create the
first. So it is never open, and its image needs no shell or start-up script.
"""

from typing import Any

from pymongo import MongoClient, errors, uri_parser

from trimtab_core.errors import UnavailableError, WrongStateError

# The first user can be given only roles of the admin database.
_ROLES = ["readWriteAnyDatabase"]
_WAIT_MILLISECONDS = 300_000
_UNAUTHORIZED = 13
_AUTHENTICATION_FAILED = 18


def ensure_user(url: str) -> None:
    """Return once the server on loopback admits the login that `url` holds."""
    parsed = uri_parser.parse_uri(url)
    user, password, port = parsed["username"], parsed["password"], parsed["nodelist"][0][1]
    try:
        if not _admits(port, user, password):
            with _client(port) as anonymous:
                anonymous.admin.command(
                    "createUser", user, pwd=password, roles=_ROLES, writeConcern={"j": True}
                )
    except errors.PyMongoError as error:
        if isinstance(error, errors.OperationFailure) and error.code == _UNAUTHORIZED:
            raise WrongStateError(
                "MongoDB's data was made with another password; put the earlier mongo-password "
                "back among the secrets, or delete MongoDB's volume to start afresh"
            ) from None
        raise UnavailableError(f"MongoDB did not take its user: {error}") from error


def _admits(port: int | None, user: str, password: str) -> bool:
    with _client(port, username=user, password=password) as client:
        try:
            client.admin.command("ping")
        except errors.OperationFailure as error:
            if error.code != _AUTHENTICATION_FAILED:
                raise
            return False
    return True


def _client(port: int | None, **login: Any) -> MongoClient[Any]:
    return MongoClient("127.0.0.1", port, serverSelectionTimeoutMS=_WAIT_MILLISECONDS, **login)
