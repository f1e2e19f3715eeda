"""Help pages: plain text, with commands by topic and examples that can be copied whole."""

import inspect
from collections.abc import Iterable
from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from trimtab_core.errors import InvalidInputError
from trimtab_core.names import closest

_OTHER_COMMANDS = "More"
_FIRST_TOPICS = ("Jobs", "Experiments", "Benchmarks")
# What other tools call our commands.
_SYNONYMS = {
    **dict.fromkeys(("ls", "list", "ps"), "jobs"),
    **dict.fromkeys(("rm", "remove"), "delete"),
    **dict.fromkeys(("describe", "show", "experiments", "trials", "benchmarks"), "get"),
    **dict.fromkeys(("ui", "dashboard"), "console"),
    "start": "up",
    "kill": "stop",
    "version": "--version",
    "completion": "--install-completion",
}
_WIDEST_NAME = 34


class Command(TyperCommand):
    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        needed = [f"{p.opts[0]} {_value(p)}" for p in _options(self, ctx) if p.required]
        given = [_value(p) if p.required else f"[{_value(p)}]" for p in _arguments(self)]
        return [*needed, "[OPTIONS]", *given]

    def format_help(self, ctx: Any, formatter: Any) -> None:
        _write_page(self, ctx, formatter, {"Arguments": list(map(_argument_row, _arguments(self)))})


class Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        topics: dict[str, list[tuple[str, str]]] = {topic: [] for topic in _FIRST_TOPICS}
        for name, command in self.commands.items():
            topic = _topic(command) or ("Commands" if ctx.parent else _OTHER_COMMANDS)
            sentence = " ".join((command.help or "").split()).partition(". ")[0]
            topics.setdefault(topic, []).append((name, sentence.removesuffix(".")))
        topics[_OTHER_COMMANDS] = topics.pop(_OTHER_COMMANDS, [])
        _write_page(self, ctx, formatter, topics)

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        if args[0] == "help" and not ctx.resilient_parsing:
            if len(args) == 1:
                typer.echo(ctx.get_help())
                raise typer.Exit
            args = [*args[1:], "--help"]
        if args[0] in self.commands or args[0].startswith("-") or ctx.resilient_parsing:
            return super().resolve_command(ctx, args)
        meant = None if ctx.parent else _SYNONYMS.get(args[0])
        if meant := meant or closest(args[0], self.commands):
            cure = f"did you mean `{ctx.command_path} {meant}`?"
        elif ctx.parent:
            cure = f"`{ctx.command_path}` takes one of {', '.join(self.commands)} first"
        else:
            cure = f"`{ctx.command_path} --help` lists them"
        raise InvalidInputError(f"no such command: {args[0][:60]}; {cure}")


def use_plain_help(app: typer.Typer) -> None:
    """Give these pages to every command under `app`."""
    for command in app.registered_commands:
        command.cls = Command
    for group in app.registered_groups:
        group.cls = Group
        if group.typer_instance is not None:
            use_plain_help(group.typer_instance)


def _write_page(
    command: TyperCommand | TyperGroup,
    ctx: Any,
    formatter: Any,
    sections: dict[str, list[tuple[str, str]]],
) -> None:
    command.format_usage(ctx, formatter)
    formatter.write_paragraph()
    formatter.write_text(inspect.cleandoc(command.help or ""))
    options: dict[str, list[tuple[str, str]]] = {}
    for option in _options(command, ctx):
        options.setdefault(_topic(option) or "Options", []).append(_option_row(option))
    for title, rows in (sections | options).items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows, col_max=_WIDEST_NAME)
    if examples := _examples(command):
        with formatter.section("Examples" if examples[1:] else "Example"):
            for example in examples:
                formatter.write(f"  {example.strip()}\n")


def _examples(command: Any) -> list[str]:
    """The examples in a command's epilog. A group that has none shows those of its commands."""
    own: list[str] = (command.epilog or "").split("Example: ")[1:]
    members = getattr(command, "commands", {}).values()
    return own or [example for member in members for example in _examples(member)]


def _topic(item: object) -> str:
    topic = getattr(item, "rich_help_panel", None)
    return topic if isinstance(topic, str) else ""


def _arguments(command: TyperCommand) -> Iterable[TyperArgument]:
    return (each for each in command.params if isinstance(each, TyperArgument) and not each.hidden)


def _options(command: TyperCommand | TyperGroup, ctx: Any) -> Iterable[TyperOption]:
    every = command.get_params(ctx)
    return (each for each in every if isinstance(each, TyperOption) and not each.hidden)


def _value(parameter: TyperArgument | TyperOption) -> str:
    named = parameter.metavar or parameter.opts[0].lstrip("-").rpartition("-")[2].upper()
    return named.strip("[]")


def _argument_row(argument: TyperArgument) -> tuple[str, str]:
    return _value(argument).removeprefix("-- "), argument.help or ""


def _option_row(option: TyperOption) -> tuple[str, str]:
    names = ", ".join([*sorted(option.opts, key=len), *option.secondary_opts])
    text = option.help or ""
    if option.is_flag:
        is_default_on = option.secondary_opts and option.default
        return names, f"{text} On by default." if is_default_on else text
    if option.default and option.show_default and "default" not in text.lower():
        text += f" Default: {option.default}."
    if option.envvar and option.show_envvar:
        text += f" Or set {option.envvar}."
    return f"{names} {_value(option)}", text
