"""What the pages' forms do. Each returns where the browser goes next; empty means to stay."""

from trimtab_console import forms
from trimtab_core.rpc.discovery import OPTIMIZER, SWITCH
from trimtab_present.addresses import url
from trimtab_present.pages.client import PageClient
from trimtab_present.pages.render import Query
from trimtab_protos.trimtab.optimizer.v1 import ExperimentsStub
from trimtab_protos.trimtab.switch.v1 import SetSwitchesRequest, TraceSwitchesStub

_ACKNOWLEDGEMENT_SECONDS = 1.0
_START_SECONDS = 120.0


async def switch(client: PageClient, form: Query) -> str:
    """Flips the switch that the form names, or else all of them."""
    names = [form["switch"]] if form.get("switch") else []
    request = SetSwitchesRequest(form.get("name", ""), names, on=form.get("on") == "true")
    request.changed_by, request.wait_seconds = "console", _ACKNOWLEDGEMENT_SECONDS
    with client.links[SWITCH].call(TraceSwitchesStub) as stub:
        await stub.set_switches(request)
    return ""


async def tune(client: PageClient, form: Query) -> str:
    """Calls the service itself, as `apply` does: the SDK would pass on our own environment."""
    link = client.links[OPTIMIZER]
    with forms.errors_at_fields(form), link.call(ExperimentsStub, timeout=_START_SECONDS) as stub:
        started = await stub.tune(forms.tune_request(form))
    return url("/experiment", name=started.name)


async def apply(client: PageClient, form: Query) -> str:
    link = client.links[OPTIMIZER]
    with forms.errors_at_fields(form), link.call(ExperimentsStub, timeout=_START_SECONDS) as stub:
        started = (await stub.apply(forms.apply_request(form))).experiments
    return url("/experiment", name=started[0].name) if started else "/benchmarks"


async def pause(client: PageClient, form: Query) -> str:
    await client.pause_experiment(form.get("name", ""))
    return ""


async def resume(client: PageClient, form: Query) -> str:
    with forms.errors_at_fields({"trials": form["trials"]} if "trials" in form else {}):
        await client.resume_experiment(form.get("name", ""), trials=forms.count_in(form, "trials"))
    return ""


async def stop(client: PageClient, form: Query) -> str:
    await client.stop_experiment(form.get("name", ""))
    return ""


async def delete(client: PageClient, form: Query) -> str:
    deleted = await client.delete_experiment(form.get("name", ""))
    return "/benchmarks" if deleted.benchmark else "/experiments"
