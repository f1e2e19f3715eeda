"""What an hour costs, on every host alike or by the host's name."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from trimtab_core.errors import InvalidInputError

_MOST_CHARACTERS = 4000
_HIGHEST = 1e9


@dataclass(frozen=True)
class Price:
    # Patterns of hosts' names, each with its price. The first that matches holds.
    rules: Sequence[tuple[str, float]] = ()

    @classmethod
    def parse(cls, text: str, field: str) -> "Price":
        """Reads `2.5` or `h100-*=4,2.5`. Empty text sets no price."""
        if len(text) > _MOST_CHARACTERS:
            raise InvalidInputError(f"{field}: use at most {_MOST_CHARACTERS} characters")
        rules = []
        for rule in text.split(",") if text else ():
            pattern, _, number = rule.rpartition("=")
            try:
                price = float(number)
            except ValueError:
                price = math.nan
            if not 0 <= price <= _HIGHEST:
                raise InvalidInputError(
                    f"{field}: {rule[:80]!r} is not a price; write it like 2.5, or by host like "
                    "h100-*=4,2.5"
                )
            rules.append((pattern.strip(), price))
        # A price without a pattern is for the hosts that no pattern matches, wherever it stands.
        return cls(sorted(rules, key=lambda rule: not rule[0]))

    def on(self, host: str) -> float:
        found = (
            price for pattern, price in self.rules if not pattern or fnmatchcase(host, pattern)
        )
        return next(found, 0.0)


@dataclass(frozen=True)
class Prices:
    gpu: Price = Price()
    core: Price = Price()

    @property
    def are_set(self) -> bool:
        return bool(self.gpu.rules or self.core.rules)
