from datetime import datetime
from typing import TYPE_CHECKING, Annotated

import typer

from trimtab_cli import completion
from trimtab_cli.connect import connect
from trimtab_cli.output import JsonOption, note, print_json, print_table, say
from trimtab_core.access.roles import Role
from trimtab_core.units import parse_seconds
from trimtab_present.wording import ago

if TYPE_CHECKING:
    from trimtab_protos.trimtab.access.v1 import NewToken

app = typer.Typer()
tokens = typer.Typer(no_args_is_help=True)
app.add_typer(tokens, name="tokens", help="Give people and jobs tokens, and see what they changed.")

Name = Annotated[str, typer.Argument(help="The token's name, such as alice or vision-jobs.")]


@tokens.command(epilog="Example: trimtab tokens create alice --role member --namespace vision")
def create(
    name: Name,
    role: Annotated[
        str,
        typer.Option(
            help="trainer reports, viewer reads, member does both and also traces, deletes and "
            "tunes, and admin does everything.",
            autocompletion=completion.one_of(*(role.value for role in Role if role.is_named)),
        ),
    ],
    namespace: Annotated[
        list[str] | None,
        typer.Option(metavar="NS", help="A namespace that it reaches; repeatable. Default: all."),
    ] = None,
    expires: Annotated[str, typer.Option(metavar="TIME", help="Its lifetime, or `never`.")] = "90d",
    as_json: JsonOption = False,
) -> None:
    """Make a token, and show its secret this once."""
    seconds = None if expires == "never" else parse_seconds(expires, "--expires")
    with connect() as client:
        created = client.create_token(name, role, namespace or (), lifetime_seconds=seconds)
    _show_secret(created, as_json)


@tokens.command("list", epilog="Example: trimtab tokens list")
def list_tokens(as_json: JsonOption = False) -> None:
    """List the named tokens, without their secrets."""
    with connect() as client:
        found = client.tokens()
    if as_json:
        print_json(found)
    elif found:
        print_table(
            ("NAME", "ROLE", "NAMESPACES", "STATE", "CREATED", "EXPIRES"),
            (
                (
                    *(each.name, each.role, ", ".join(each.namespaces) or "(all)", each.state),
                    *(ago(each.created_at), _local(each.expires_at) or "never"),
                )
                for each in found
            ),
        )
    else:
        say("There is no named token; `trimtab tokens create` makes one.")


@tokens.command(epilog="Example: trimtab tokens rotate vision-jobs --grace 1h")
def rotate(
    name: Name,
    grace: Annotated[
        str,
        typer.Option(metavar="TIME", help="How long the old secret keeps its rights; may be 0."),
    ] = "24h",
    as_json: JsonOption = False,
) -> None:
    """Give a token a new secret. Runs that are under way go on reporting with the old one."""
    seconds = 0 if grace in ("0", "0s") else parse_seconds(grace, "--grace")
    with connect() as client:
        rotated = client.rotate_token(name, grace_seconds=seconds)
    _show_secret(rotated, as_json)


@tokens.command(epilog="Example: trimtab tokens revoke alice")
def revoke(
    name: Name,
    release_namespaces: Annotated[
        bool,
        typer.Option(
            "--release-namespaces",
            help="Let calls without a token reach its namespaces, if no other token has them.",
        ),
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """End a token within seconds, for running jobs too."""
    with connect() as client:
        revoked = client.revoke_token(name, release_namespaces=release_namespaces)
    if as_json:
        print_json(revoked)
    else:
        say(f"Revoked {name}.")


@tokens.command(epilog="Example: trimtab tokens history alice")
def history(
    name: Annotated[str, typer.Argument(help="Only the changes made with this token.")] = "",
    limit: Annotated[int, typer.Option(min=1, help="How many of the latest to show.")] = 100,
    as_json: JsonOption = False,
) -> None:
    """Show who changed what, newest first."""
    with connect() as client:
        changes = client.changes(token=name, limit=limit)
    if as_json:
        print_json(changes)
    elif changes:
        print_table(
            ("WHEN", "TOKEN", "CALL", "ABOUT", "OUTCOME"),
            ((_local(c.at), c.token, c.method, c.subject, c.outcome or "unknown") for c in changes),
        )
    else:
        say("No change has been recorded.")


@tokens.command(epilog="Example: trimtab tokens whoami")
def whoami(as_json: JsonOption = False) -> None:
    """Show the name, role and namespaces of the token in use."""
    with connect() as client:
        me = client.whoami()
    if as_json:
        print_json({"name": me.name, "role": me.role, "namespaces": me.namespaces})
    else:
        say(f"{me.name} has the role {me.role} in {_where(me.namespaces)}.")


def _show_secret(new: "NewToken", as_json: bool) -> None:
    from trimtab_core.messages import to_plain

    token = new.details
    assert token is not None
    if as_json:
        print_json({"token": new.token, **to_plain(token)})
        return
    print(new.token)
    until = f"until {_local(token.expires_at)}" if token.expires_at else "until it is revoked"
    note(
        f"{token.name} has the role {token.role} in {_where(token.namespaces)} {until}. Its holder "
        "sets TRIMTAB_TOKEN to this secret, which cannot be shown again."
    )


def _where(namespaces: list[str]) -> str:
    return ", ".join(namespaces) or "every namespace"


def _local(time: datetime | None) -> str:
    return f"{time.astimezone():%Y-%m-%d %H:%M:%S}" if time else ""
