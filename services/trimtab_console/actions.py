"""What the pages' forms do. Each returns where the browser goes next; empty means to stay."""

from trimtab_console import forms
from trimtab_console.backend import Backend
from trimtab_present.addresses import url
from trimtab_present.pages.render import Query


async def switch(backend: Backend, form: Query) -> str:
    """Flips the switch that the form names, or else all of them."""
    names = [form["switch"]] if form.get("switch") else []
    await backend.flip(form.get("name", ""), names, on=form.get("on") == "true")
    return ""


async def tune(backend: Backend, form: Query) -> str:
    with forms.errors_at_fields(form):
        (name,) = await backend.start(forms.tune_request(form))
    return url("/experiment", name=name)


async def apply(backend: Backend, form: Query) -> str:
    with forms.errors_at_fields(form):
        names = await backend.start(forms.apply_request(form))
    return url("/experiment", name=names[0]) if names else "/benchmarks"


async def pause(backend: Backend, form: Query) -> str:
    await backend.pause_experiment(form.get("name", ""))
    return ""


async def resume(backend: Backend, form: Query) -> str:
    with forms.errors_at_fields({"trials": form["trials"]} if "trials" in form else {}):
        await backend.resume_experiment(form.get("name", ""), trials=forms.count_in(form, "trials"))
    return ""


async def stop(backend: Backend, form: Query) -> str:
    await backend.stop_experiment(form.get("name", ""))
    return ""


async def delete(backend: Backend, form: Query) -> str:
    deleted = await backend.delete_experiment(form.get("name", ""))
    return "/benchmarks" if deleted.benchmark else "/experiments"
