"""The Tokens API, which every service serves."""

from trimtab_protos.trimtab.access import v1 as api
from trimtab_runtime.access.audit import Audit, record_subject
from trimtab_runtime.access.identity import caller
from trimtab_runtime.access.named_tokens import NamedTokens
from trimtab_runtime.access.rules import Access, allow


class TokensApi(api.TokensBase):
    def __init__(self, tokens: NamedTokens, audit: Audit) -> None:
        self._tokens = tokens
        self._audit = audit

    async def create_token(self, message: api.CreateTokenRequest) -> api.NewToken:
        created = await self._tokens.create(message, caller().name)
        where = ", ".join(message.namespaces) or "every namespace"
        record_subject(f"{message.name} ({message.role} in {where})")
        return created

    async def rotate_token(self, message: api.RotateTokenRequest) -> api.NewToken:
        return await self._tokens.rotate(message)

    async def revoke_token(self, message: api.RevokeTokenRequest) -> api.Token:
        return await self._tokens.revoke(message)

    async def list_tokens(self, message: api.ListTokensRequest) -> api.ListTokensReply:
        return api.ListTokensReply(await self._tokens.all())

    async def list_changes(self, message: api.ListChangesRequest) -> api.ListChangesReply:
        return await self._audit.page(message)

    @allow(Access.ANY, scoped=True)
    async def get_caller(self, message: api.GetCallerRequest) -> api.Caller:
        who = caller()
        namespaces = sorted(who.namespaces or ())
        return api.Caller(who.name, who.role or "", namespaces, who.job, who.token_id)
