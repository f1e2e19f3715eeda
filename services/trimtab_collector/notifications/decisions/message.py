"""The message that tells of an incident. A webhook gets all of it, and a chat its text."""

import re
from dataclasses import dataclass
from urllib.parse import quote, urlencode

from trimtab_collector.notifications.decisions.incident import Incident
from trimtab_core.messages import format_time
from trimtab_core.units import format_ranks

_MOST_HOSTS = 5
# Discord takes 2,000 characters in all, and the link must survive.
_TITLE_CHARACTERS = 240
_LINE_CHARACTERS = 500
_PLACE_CHARACTERS = 200
_WITHOUT_A_LINK = (
    "For a link to the console here, an admin sets TRIMTAB_CONSOLE_URL on the collector."
)
# A zero-width space ends a mention such as @channel, and parts the halves of a Markdown link.
_MENTION_OR_LINK = re.compile(r"@(?=\S)|\](?=\s*[(\[])")
# Slack, Teams and Google Chat write their mentions and links between angle brackets.
_ANGLES = str.maketrans("<>", "\u2039\u203a")


@dataclass(frozen=True)
class Message:
    id: str
    kind: str
    time: str
    namespace: str
    job: str
    run_id: str
    cause: str
    hosts: list[str]
    ranks: list[int]
    summary: str
    cure: str
    link: str
    # Unlike the fields above, these two are safe to show in any chat. The text has the title too.
    title: str
    text: str

    @property
    def body(self) -> str:
        return self.text.removeprefix(self.title).lstrip()


def message_of(incident: Incident, console_url: str | None) -> Message:
    link = _link(incident, console_url) if console_url else ""
    title = as_text(incident.title, _TITLE_CHARACTERS)
    lines = [
        title,
        as_text(incident.summary, _LINE_CHARACTERS),
        as_text(_place(incident), _PLACE_CHARACTERS),
        as_text(incident.cure, _LINE_CHARACTERS),
        link or _WITHOUT_A_LINK,
        f"Incident {incident.id}",
    ]
    return Message(
        id=incident.id,
        kind=incident.kinds[0],
        time=format_time(incident.time),
        namespace=incident.namespace,
        job=incident.job,
        run_id=incident.run_id,
        cause=incident.cause,
        hosts=incident.hosts,
        ranks=incident.ranks,
        summary=incident.summary,
        cure=incident.cure,
        link=link,
        title=title,
        text="\n".join(filter(None, lines)),
    )


def as_text(text: str, most: int) -> str:
    """One line that can mention nobody and hide no link, whichever chat shows it."""
    line = " ".join("".join(each if each.isprintable() else " " for each in text).split())
    line = _MENTION_OR_LINK.sub("\\g<0>\u200b", line).translate(_ANGLES)
    return line if len(line) <= most else f"{line[: most - 3]}..."


def _place(incident: Incident) -> str:
    hosts = ", ".join(incident.hosts[:_MOST_HOSTS])
    if len(incident.hosts) > _MOST_HOSTS:
        hosts += f" and {len(incident.hosts) - _MOST_HOSTS:,} more"
    parts = [format_ranks(incident.ranks) if incident.ranks else "", hosts]
    return f"Where: {' on '.join(filter(None, parts))}." if any(parts) else ""


def _link(incident: Incident, console_url: str) -> str:
    if not incident.job:
        return f"{console_url}/{'fleet' * bool(incident.hosts)}"
    query = {"name": incident.job} | ({"run": incident.run_id} if incident.run_id else {})
    return f"{console_url}/job?{urlencode(query, quote_via=quote)}"
