"""Which links have been used, and which sessions have ended. switch-service keeps the record.

While that service is down, the console must still show so. A replica then goes by what it last
knew of a session, and admits none that it does not know.
"""

import time

from trimtab_core.access.sign_in import SESSION_SECONDS
from trimtab_core.errors import UnauthenticatedError, UnavailableError
from trimtab_core.rpc.discovery import SWITCH
from trimtab_present.pages.client import PageClient
from trimtab_protos.trimtab.switch.v1 import Pass, PassesStub
from trimtab_runtime.tasks import Tasks

# After a failure, known sessions do not wait for the record for this long.
_BACKOFF_SECONDS = 5.0


class Sessions:
    """Takes the ids of links and sessions whose signatures the guard has checked."""

    def __init__(self, client: PageClient, patience_seconds: float) -> None:
        self._link = client.links[SWITCH]
        self._patience_seconds = patience_seconds
        self._tasks = Tasks()
        # Whether each has ended, and when this replica learned so.
        self._known: dict[str, tuple[bool, float]] = {}
        self._backoff_until = 0.0

    async def use_link(self, link: str) -> None:
        try:
            was_used = await self._spend(link)
        except UnavailableError as error:
            raise UnauthenticatedError(
                f"A link cannot be checked at present ({error}). Paste your token instead."
            ) from None
        if was_used:
            raise UnauthenticatedError("That link has been used, and each works only once.")

    def begin(self, session: str) -> None:
        self._note(session, has_ended=False)

    async def end(self, session: str) -> None:
        self._note(session, has_ended=True)
        try:
            await self._spend(session)
        except UnavailableError:
            self._tasks.supervise("sign-out", lambda: self._spend(session))

    async def has_ended(self, session: str) -> bool:
        is_known = session in self._known
        if not (is_known and (self._known[session][0] or time.monotonic() < self._backoff_until)):
            try:
                with self._link.call(PassesStub, timeout=self._patience_seconds) as stub:
                    spent = (await stub.get_pass(Pass(session))).spent
            except UnavailableError as error:
                self._backoff_until = time.monotonic() + _BACKOFF_SECONDS
                if not is_known:
                    raise UnauthenticatedError(f"the session cannot be checked: {error}") from None
            else:
                if spent or session not in self._known:
                    self._note(session, has_ended=spent)
        return self._known[session][0]

    async def close(self) -> None:
        await self._tasks.close()

    async def _spend(self, pass_id: str) -> bool:
        """Returns whether it had been spent before."""
        with self._link.call(PassesStub, timeout=self._patience_seconds) as stub:
            return (await stub.spend_pass(Pass(pass_id))).spent

    def _note(self, session: str, *, has_ended: bool) -> None:
        now = time.monotonic()
        self._known = {key: it for key, it in self._known.items() if now - it[1] < SESSION_SECONDS}
        self._known[session] = has_ended, now
