"""Tokens that are made at each service in turn. Every other one is revoked at the next."""

import asyncio
import time
from itertools import count

from grpclib import GRPCError, Status

from tests.faults.installation import SERVICE_ROLES
from tests.faults.workloads.base import PAUSE_SECONDS, Workload, not_once
from tests.support.reports import linked
from trimtab.errors import UnauthenticatedError
from trimtab_cli.local.suite import MONGODB
from trimtab_core.rpc.discovery import SERVICES
from trimtab_protos.trimtab.access import v1 as api

_LANES = 2


class Tokens(Workload):
    needs = frozenset({*SERVICE_ROLES, MONGODB})

    def __init__(self, *arguments):
        super().__init__(*arguments)
        # The secrets of the tokens whose creation was acknowledged, by name.
        self.secrets = {}
        self.revoked = set()
        self.refusals = []
        self._numbers = count()

    async def work(self):
        await asyncio.gather(*(self._administer() for _ in range(_LANES)))

    async def _administer(self):
        while not self.stopping:
            began, number = time.time(), next(self._numbers)
            name, turn = f"token-{number}", number // 2
            maker, revoker = (SERVICES[each % len(SERVICES)] for each in (turn, turn + 1))
            # It is tried once, since a lost reply takes the only copy of the secret with it.
            request = api.CreateTokenRequest(name, "viewer", ["holders"])
            if made := await self.attempt(maker, api.TokensStub, "create_token", request):
                self.secrets[name] = made.token
                self.counts.update(["acknowledged writes", "tokens"])
                for service in SERVICES:
                    if not await self._works(name, service):
                        self.refusals.append(f"{service.name} refused {name} when it was new")
                self.confirmed_at = max(self.confirmed_at, began)
                if number % 2:
                    await self._revoke(name, revoker)
            await asyncio.sleep(8 * PAUSE_SECONDS)

    async def _revoke(self, name, revoker):
        await self.insist(revoker, api.TokensStub, "revoke_token", api.RevokeTokenRequest(name))
        self.revoked.add(name)
        self.counts.update(["acknowledged writes", "revocations"])
        for service in SERVICES:
            while await self._works(name, service):
                self.last_error = f"{service.name} still takes {name}"
                await asyncio.sleep(2 * PAUSE_SECONDS)

    async def _works(self, name, service):
        call = service, api.TokensStub, "get_caller", api.GetCallerRequest()
        try:
            return (await self.insist(*call, metadata=self._header(name))).name == name
        except UnauthenticatedError:
            return False

    def _header(self, name):
        return {"authorization": f"Bearer {self.secrets[name]}"}

    async def audit(self, client, events):
        problems, live = list(self.refusals), self.secrets.keys() - self.revoked
        for service in SERVICES:
            for node in self.installation.nodes[service.name]:
                taken = await self._taken_by(service, node)
                problems += not_once(f"tokens that work at {node.name}", live, taken)
        changes, stored = await client.changes(limit=None), await client.tokens()
        # A change whose reply was lost must be on record too, if it had its effect.
        for method, names in (
            ("CreateToken", {*self.secrets, *(each.name for each in stored)}),
            ("RevokeToken", self.revoked),
        ):
            recorded = {c.subject.partition(" ")[0] for c in changes if c.method == method}
            problems += not_once(f"records of {method}", names, recorded & names)
        for problem in problems:
            yield problem

    async def _taken_by(self, service, node):
        taken = []
        with linked(self.installation, api.TokensStub, service, node.address("grpc")) as stub:
            for name in self.secrets:
                try:
                    caller = await stub.get_caller(metadata=self._header(name))
                except GRPCError as error:
                    if error.status is not Status.UNAUTHENTICATED:
                        raise
                else:
                    taken.append(caller.name)
        return taken
