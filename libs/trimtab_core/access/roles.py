"""The roles that a caller can have."""

import enum


class Role(str, enum.Enum):
    TRAINER = "trainer"
    VIEWER = "viewer"
    MEMBER = "member"
    ADMIN = "admin"
    # The role of the home's reader-token, for Prometheus.
    READER = "reader"
    # Someone who has been sent a link to one job.
    GUEST = "guest"

    def __str__(self) -> str:
        return self.value

    @property
    def is_named(self) -> bool:
        """Whether a named token can have this role."""
        return self not in (Role.READER, Role.GUEST)
