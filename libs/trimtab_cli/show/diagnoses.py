"""A diagnosis, and a job's history of them, in the terminal."""

import textwrap
from collections.abc import Sequence

from trimtab_cli.output import console, print_table, say, state_cell
from trimtab_cli.show.gpu_time import print_gpu_time
from trimtab_core.units import format_seconds
from trimtab_present import verdicts
from trimtab_present.wording import ago, counted
from trimtab_protos.trimtab.collector.v1 import Diagnosis, Finding, TimeSplit

_RANKS_SHOWN = 16
_WIDEST_TEXT = 100


def print_diagnosis(diagnosis: Diagnosis) -> None:
    say(verdicts.headline(diagnosis), "bold")
    for finding in diagnosis.findings:
        say()
        _print_finding(finding)
    if about_the_run := [*diagnosis.notes, *verdicts.whole_run(diagnosis)]:
        say()
        for sentence in about_the_run:
            _say_wrapped(sentence, "")
    blamed = {rank for finding in diagnosis.findings for rank in finding.ranks}
    if diagnosis.gpu_time:
        say()
        print_gpu_time(diagnosis.gpu_time, blamed)
    # A few traced steps are no guide to a finding that took the whole run to show.
    elif diagnosis.splits and (diagnosis.time is None or len(diagnosis.splits) > 1):
        say()
        say("In the traced steps:", "dim")
        _print_splits(diagnosis.splits, blamed)


def _print_finding(finding: Finding) -> None:
    say(verdicts.title(finding), "bold yellow")
    _say_wrapped(finding.summary, "  ")
    for sentence in finding.evidence:
        _say_wrapped(sentence, "  - ")
    for place in () if finding.stack else finding.where:
        say(f"      {place.file}:{place.line} in {place.function}", "dim")
    for frame in finding.stack:
        say(textwrap.indent(frame.rstrip(), "      "), "dim")
    _say_wrapped(" ".join([finding.advice, verdicts.invitation(finding)]).rstrip(), "  To do: ")


def _say_wrapped(text: str, lead: str) -> None:
    if not console().is_terminal:
        say(lead + text)
        return
    width = max(40, min(console().width, _WIDEST_TEXT))
    say(textwrap.fill(text, width, initial_indent=lead, subsequent_indent=" " * len(lead)))


def _print_splits(splits: Sequence[TimeSplit], blamed: set[int]) -> None:
    """Where there are many ranks, shows those at fault and those that the others wait for."""
    shown = sorted(splits, key=lambda split: (split.rank not in blamed, split.waiting))
    shown = sorted(shown[:_RANKS_SHOWN], key=lambda split: split.rank)
    parts = [part for part in verdicts.STEP_PARTS if any(getattr(split, part) for split in shown)]
    print_table(
        (">RANK", *(f">{verdicts.STEP_PARTS[part].split()[0].upper()}" for part in parts), ""),
        (
            (
                str(split.rank),
                *(format_seconds(round(getattr(split, part), 5)) for part in parts),
                "<-" if split.rank in blamed and len(blamed) < len(splits) else "",
            )
            for split in shown
        ),
    )
    if len(splits) > len(shown):
        say(f"and {counted(len(splits) - len(shown), 'more rank')}; --json has them all", "dim")


def print_history(diagnoses: list[Diagnosis]) -> None:
    if not diagnoses:
        say("No diagnosis yet. Trimtab opens one when a run starts to make steps, or slows down.")
        return
    print_table(
        ("NOTICED", "TRIGGER", "STATE", "WHEN", ">STEP TIME", "FINDINGS"),
        (
            (
                ago(each.noticed_at),
                each.trigger,
                state_cell(each.state),
                verdicts.slow_steps(each),
                format_seconds(each.step_seconds) if each.step_seconds else "-",
                "; ".join(map(verdicts.title, each.findings)) or "-",
            )
            for each in diagnoses
        ),
    )
