"""The page of a job's read-only links, and its two actions."""

from trimtab_core.names import full_name
from trimtab_core.rpc.discovery import SWITCH
from trimtab_core.units import parse_seconds
from trimtab_present.addresses import url
from trimtab_present.pages.client import Fetcher, PageClient
from trimtab_present.pages.render import Page, Query
from trimtab_protos.trimtab.switch import v1 as api


async def links(fetcher: Fetcher, query: Query) -> Page:
    name = full_name(query.get("name", ""), "name")

    async def listed(client: PageClient) -> list[api.JobLink]:
        with client.links[SWITCH].call(api.JobLinksStub) as stub:
            return (await stub.list_job_links(api.ListJobLinksRequest(name))).links

    content = {"name": name, "links": await fetcher.require(SWITCH, listed)}
    return Page("links", f"Share {name}", "jobs", content=content)


async def share(client: PageClient, form: Query) -> str:
    """The code travels in the fragment, which a browser keeps to itself. It is shown only once."""
    seconds = parse_seconds(form.get("expires", "7d"), "expires")
    with client.links[SWITCH].call(api.JobLinksStub) as stub:
        made = await stub.create_job_link(api.CreateJobLinkRequest(form.get("name", ""), seconds))
    return f"{url('/links', name=made.job, made=made.id)}#link={made.code}"


async def withdraw(client: PageClient, form: Query) -> str:
    name = form.get("name", "")
    with client.links[SWITCH].call(api.JobLinksStub) as stub:
        await stub.withdraw_job_link(api.WithdrawJobLinkRequest(name, form.get("id", "")))
    return ""
