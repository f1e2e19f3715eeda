"""Which faults happen, in what order and for how long: all from one seed."""

import random
from typing import NamedTuple

from tests.faults.installation import LEASE_SECONDS, ROLES, SERVICE_ROLES
from trimtab_cli.local.suite import MONGODB, NATS

KILL, FREEZE, RESTART = "kill", "freeze", "restart"
# Kill NATS, and delete its store.
WIPE = "wipe"
# In place of a node's number: MongoDB's primary, or the leader of the stream.
LEADER = "leader"

_LONG_SECONDS = LEASE_SECONDS + 4


class Fault(NamedTuple):
    kind: str
    role: str
    node: int | str = 0


class Round(NamedTuple):
    """Faults at one time. They last `seconds`, and until whatever can go on has done so."""

    faults: list[Fault]
    seconds: float
    # Clients leave a frozen replica only when their pings go unanswered, which takes 50 s.
    until_clients_move: bool = False


def seeded_rounds(seed, count, *, replicated, long_share):
    """At least `count` faults, a few roles at a time, from decks of every kind for every role."""
    dice = random.Random(seed)
    rounds, dealt = [], 0
    while dealt < count:
        deck = [(kind, role) for kind in (KILL, FREEZE, RESTART) for role in ROLES]
        deck += [] if replicated else [(WIPE, NATS)]
        dice.shuffle(deck)
        while deck and dealt < count:
            of_each_role = {role: (kind, role) for kind, role in reversed(deck)}
            cards = [card for card in deck if card in of_each_role.values()]
            cards = cards[: dice.choice([2, 3, 3])]
            deck = [card for card in deck if card not in cards]
            faults = [Fault(*card, _node(dice, card[1]) if replicated else 0) for card in cards]
            seconds = _LONG_SECONDS if dice.random() < long_share else dice.uniform(0.1, 2)
            rounds.append(Round(faults, round(seconds, 1)))
            dealt += len(faults)
    return rounds


def failovers():
    """Each server's leader and each replica goes, and work must go on without it."""
    return [
        Round([Fault(KILL, MONGODB, LEADER), *(Fault(KILL, r, 0) for r in SERVICE_ROLES)], 0),
        Round([Fault(KILL, NATS, LEADER), *(Fault(KILL, r, 1) for r in SERVICE_ROLES)], 0),
        Round([Fault(FREEZE, MONGODB, LEADER), Fault(FREEZE, NATS, LEADER)], 0),
    ]


def frozen_replicas():
    return Round([Fault(FREEZE, role) for role in SERVICE_ROLES], 0, until_clients_move=True)


def _node(dice, role):
    return dice.randrange(2) if role in SERVICE_ROLES else dice.choice([LEADER, LEADER, 0, 1, 2])
