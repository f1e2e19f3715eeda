"""Decides which print of a metric is its value. `tune` and the parser `pairs:KEY` both use this."""

import difflib
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum

from trimtab_core.trials import LOGGED_PREFIX
from trimtab_parsers.amounts import Amount, amount_at
from trimtab_parsers.prints import Print, Scanner
from trimtab_parsers.result import NoResultError
from trimtab_parsers.units import NO_UNIT, Unit, converted, unit_in_name

# tqdm's line up to its last bracket, and Rich's whole line.
_BAR = re.compile(
    r"\[[0-9:]{5,12}+(?:<[0-9:?]{1,12}+)?, *+[0-9.?]++ ?\w*+/\w++(?:[^\[\]]|\[[^\[\]]*+\])*+\]?"
    r"|[━╸╺] [^━]{0,40}[0-9]:[0-9][0-9]:[0-9][0-9].*+"
)
_BAR_PERCENTAGE = re.compile(r"[0-9]{1,3}%\|")
# Words that mark a figure as the run's result, as one from before the run, or as another one.
_CLOSING = re.compile(
    r"(?i)(?<![a-z])(?:final|test|held.?out|eval|evaluation|val|valid|validation|results?"
    r"|summary|overall|measured)(?![a-z])"
)
_OPENING = re.compile(r"(?i)\b(?:initial|before|baseline|warm.?up|untrained|sanity)\b")
_OTHER_FIGURE = re.compile(
    r"(?i)\b(?:best|worst|peak|max|maximum|min|minimum|median|std|stddev|p[0-9]++|target"
    r"|expected|requested|previous|baseline|initial)\b"
)
# A shell's or a program's echo of its command line.
_ECHO = re.compile(r"(?i)\++ |(?:args|arguments|config|flags|options|settings|command|cmd): ")
# A row of a report, such as `Mean latency: 3`, whose label can be offered for a misspelt name.
_ROW = re.compile(r"\s*+([^\W\d][^:=]{0,99}+): +[-+]?[0-9]")
_FIGURE = re.compile(r"(?<=[=: ])[0-9][0-9.]*+")
# A line that is part of an object printed over several lines.
_PART_OF_OBJECT = re.compile(r"\s*+[\"'\]}]|.*[,\[{(]$")
_VALUE = re.compile(r"(?:[^\s,;\]}]|,(?=[0-9])| (?=[0-9│|])|(?<=[│|]) ){0,64}")
# Python follows each of these with an indented line of the program's source.
_BEFORE_SOURCE = re.compile(r'\.py:[0-9]++: \w{0,60}Warning: |  File "[^"]{1,500}+", line [0-9]')
_INDENTED = re.compile(r"(?:\[\w{1,20}+\]:)?+  ")
_MOST_LABELS = 100


class UnreadableError(NoResultError):
    """The metric was printed, but its value is no number or cannot be told."""


class _Rank(IntEnum):
    """A print replaces an earlier one unless that has a higher rank."""

    SETTING = 0  # Namespace(loss=1)
    ASIDE = 1  # best loss: 1
    PLAIN = 2  # loss=1
    LOGGED = 3  # job.log(loss=1)


@dataclass
class _Metric:
    """What has been printed under one name. `last` is the print that counts so far."""

    last: Print
    rank: _Rank
    # What a progress bar last showed, and how many new values it needs to replace `last`.
    on_bar: str | None = None
    bar_values_needed: float = 0
    # The last print under each longer label that ends in the name.
    labels: dict[str, Print] = field(default_factory=dict)
    has_decimal_commas: bool = False

    def take(self, found: Print, rank: _Rank, *, is_on_bar: bool) -> bool:
        """Whether this print is now the one that counts."""
        if rank > _Rank.SETTING and len(self.labels) < _MOST_LABELS:
            self.labels[found.qualifier] = found
        if rank < self.rank:
            return False
        if is_on_bar:
            # A bar is drawn again when it closes and after other output, which is no news.
            if (value := _value_text(found)) == self.on_bar:
                return False
            self.on_bar, self.bar_values_needed = value, self.bar_values_needed - 1
            if self.bar_values_needed > 0 and rank == self.rank:
                return False
        elif _CLOSING.search(found.lead) and not _OPENING.search(found.lead):
            # No bar replaces a closing figure.
            self.bar_values_needed = float("inf")
        else:
            # A bar that is already shown may be drawn once more with a value from before this line.
            self.bar_values_needed = 1 if self.on_bar is None else 2
        if re.match(r"[-+]?[0-9]++,[0-9]", found.text) and (amount := amount_at(found.text)):
            self.has_decimal_commas |= amount.has_decimal_comma
        self.last, self.rank = found, rank
        return True

    def amount(self) -> Amount:
        last, shown = self.last, _shown(self.last)
        if self.rank == _Rank.SETTING:
            raise UnreadableError(f"{shown} only among its options, and not as a result")
        amount = amount_of(last)
        if amount is None:
            raise UnreadableError(f"{shown}, not a finite number with one reading and a known unit")
        if self.has_decimal_commas and "," in amount.digits and not amount.has_decimal_comma:
            raise UnreadableError(
                f"{shown} after a decimal comma, so it is ambiguous; run it with LC_NUMERIC=C"
            )
        if last.qualifier and not _CLOSING.search(last.qualifier):
            for qualifier, other in self.labels.items():
                if not _OPENING.search(qualifier) and amount_of(other) != amount:
                    raise UnreadableError(
                        f"both {_shown(other)} and {shown}, so {last.name} is ambiguous; "
                        f"name the metric in full, as in {last.qualifier + last.name!r}"
                    )
        return amount


class PrintedMetrics:
    """Follows a program's output, and keeps what it needs of the `wanted` names and a few more."""

    def __init__(self, wanted: Sequence[str], most_others: int) -> None:
        self._wanted = wanted
        self._most_others = most_others
        self._scanner = Scanner(wanted)
        # Most lines have no `=`, no wanted name and no part in an object, and are passed over.
        ends = (re.escape(name.rpartition(".")[2]) for name in wanted)
        self._notable = re.compile("|".join([r"[={}]|^\s*+\]|\[$", *ends]))
        self._metrics: dict[str, _Metric] = {}
        # Names that are not followed, in order, to offer for one that was not printed.
        self._other_names: dict[str, None] = {}
        self._source_may_follow = False

    def read(self, text: str, *, every_print: bool = False) -> list[Print]:
        """Takes whole lines. Returns the prints of wanted names that counted when they came.

        Unless `every_print` is asked for, it may pass over those that a later line replaces.
        """
        counted, text = [], self._without_source(text).replace("\r", "\n")
        is_thinned = not every_print and not any(map(_FIGURE.search, self._wanted))
        for line in _without_repeats(text) if is_thinned else text.split("\n"):
            if len(self._other_names) < _MOST_LABELS and (row := _ROW.match(line)):
                self._other_names[row[1].strip()] = None
            if not self._notable.search(line):
                continue
            if LOGGED_PREFIX not in line and (bar := _BAR.search(line)):
                counted += self._read_line(
                    _BAR_PERCENTAGE.sub("|", line[: bar.end()]), is_on_bar=True
                )
                line = line[bar.end() :]
            counted += self._read_line(line, is_on_bar=False)
        return counted

    def amount(self, name: str) -> Amount | None:
        """None if it was never printed. Raises `UnreadableError`, which says what was printed."""
        return self._metrics[name].amount() if name in self._metrics else None

    def amounts(self) -> dict[str, Amount]:
        """Those that can be read."""
        found = {}
        for name, metric in self._metrics.items():
            with suppress(UnreadableError):
                found[name] = metric.amount()
        return found

    def is_logged(self, name: str) -> bool:
        return name in self._metrics and self._metrics[name].rank == _Rank.LOGGED

    def names_like(self, name: str) -> list[str]:
        """What to offer for a name that was not printed."""
        names = {each.lower(): each for each in (*self._other_names, *self._metrics)}
        close = difflib.get_close_matches(name.lower(), names, 3, cutoff=0.6)
        found = [*(names[each] for each in close), *(self.amounts() or self._other_names)]
        return list(dict.fromkeys(found))[:8]

    def _without_source(self, text: str) -> str:
        """The code that a warning or a traceback quotes, such as `loss = 2 * x`, is no print."""
        if not (self._source_may_follow or _BEFORE_SOURCE.search(text)):
            return text
        kept = []
        for line in text.removesuffix("\n").split("\n"):
            if not (self._source_may_follow and _INDENTED.match(line)):
                kept.append(line)
            self._source_may_follow = bool(_BEFORE_SOURCE.search(line))
        return "\n".join(kept)

    def _read_line(self, line: str, *, is_on_bar: bool) -> list[Print]:
        prints, counted = list(self._scanner.prints(line)), []
        is_logged = LOGGED_PREFIX in line
        # Colons are everywhere, so other names count with one only beside a wanted metric.
        takes_all = is_logged or any(each.name in self._wanted for each in prints)
        # Beside `accuracy` itself, `per_class.cat.accuracy` is another metric.
        exact = {each.name for each in prints if not each.qualifier}
        for each in prints:
            if each.qualifier.endswith(".") and each.name in exact:
                continue
            is_wanted, metric = each.name in self._wanted, self._metrics.get(each.name)
            rank = _Rank.LOGGED if is_logged else _rank(each)
            if not (is_wanted or each.is_assignment or takes_all):
                if len(self._other_names) < _MOST_LABELS and amount_at(each.text):
                    self._other_names[each.name] = None
                continue
            if metric is None:
                if not (is_wanted or self._has_room_for(each)):
                    continue
                metric = self._metrics[each.name] = _Metric(each, rank)
            if metric.take(each, rank, is_on_bar=is_on_bar) and is_wanted and rank >= _Rank.PLAIN:
                counted.append(each)
        return counted

    def _has_room_for(self, other: Print) -> bool:
        if len(self._metrics) >= self._most_others or other.is_setting:
            return False
        # `gpus=0,1` is a list.
        return (amount := amount_at(other.text)) is not None and not amount.has_decimal_comma


def _without_repeats(text: str) -> list[str]:
    """Of lines that differ only in their figures, the last. A slow reader holds its program up."""
    shapes = _FIGURE.sub("0", text).split("\n")
    last = {shape: number for number, shape in enumerate(shapes)}
    # What a bar's draw or a part of an object means depends on the lines before it.
    return [
        line
        for number, (line, shape) in enumerate(zip(text.split("\n"), shapes, strict=True))
        if last[shape] == number or _PART_OF_OBJECT.match(line) or _BAR.search(line)
    ]


def amount_of(found: Print) -> Amount | None:
    return named_amount(found.name, found.text, found.unit or NO_UNIT)


def named_amount(name: str, text: str, unit: Unit = NO_UNIT) -> Amount | None:
    """A name that states a unit gets its value in that unit, as a bare number."""
    if (amount := amount_at(text)) is None:
        return None
    if amount.unit == NO_UNIT:
        amount = amount._replace(unit=unit)
    stated = unit_in_name(name)
    if stated and stated.base == amount.unit.base:
        return amount._replace(value=converted(amount.value, amount.unit, stated), unit=NO_UNIT)
    return amount


def _rank(found: Print) -> _Rank:
    if found.is_setting:
        return _Rank.SETTING
    is_aside = _ECHO.match(found.lead) or _OTHER_FIGURE.search(found.qualifier)
    return _Rank.ASIDE if is_aside else _Rank.PLAIN


def _value_text(found: Print) -> str:
    match = _VALUE.match(found.text)
    assert match is not None
    return match[0]


def _shown(found: Print) -> str:
    return " ".join(f"{found.shown}{_value_text(found)}".split())
