"""Which faults happen, in what order and for how long: all from one seed."""

import random
from typing import NamedTuple

from tests.faults.installation import CLIENTS, LEASE_SECONDS, PEERS, ROLES, SERVICE_ROLES
from tests.faults.relay import CUTS
from trimtab_cli.local.suite import MONGODB, NATS
from trimtab_core.rpc.discovery import BRAIN, COLLECTOR, OPTIMIZER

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
    # For a cut: what the service is cut off from.
    peer: str | None = None


class Round(NamedTuple):
    """Faults at one time. They last `seconds`, and until whatever can go on has done so."""

    faults: list[Fault]
    seconds: float
    # Clients leave a frozen replica only when their pings go unanswered, which takes 50 s.
    until_clients_move: bool = False
    # Whether it lasts until each cut has met traffic, which another fault could prevent.
    until_felt: bool = False


def seeded_rounds(seed, count, *, replicated, long_share, with_cuts=False):
    """At least `count` faults, a few roles at a time, from decks of every kind for every role.

    `with_cuts` adds each kind of cut from each peer to a deck, for two of the services.
    """
    dice = random.Random(seed)
    rounds, dealt = [], 0
    while dealt < count:
        deck = [Fault(kind, role) for kind in (KILL, FREEZE, RESTART) for role in ROLES]
        deck += [] if replicated else [Fault(WIPE, NATS)]
        if with_cuts:
            deck += [
                Fault(kind, role, peer=peer)
                for kind in CUTS
                for peer in PEERS
                for role in dice.sample(SERVICE_ROLES, 2)
            ]
        dice.shuffle(deck)
        while deck and dealt < count:
            of_each_role = {card.role: card for card in reversed(deck)}
            cards = [card for card in deck if card in of_each_role.values()]
            cards = cards[: dice.choice([2, 3, 3])]
            deck = [card for card in deck if card not in cards]
            faults = [c._replace(node=_node(dice, c.role)) if replicated else c for c in cards]
            seconds = _LONG_SECONDS if dice.random() < long_share else dice.uniform(0.1, 2)
            rounds.append(Round(faults, round(seconds, 1)))
            dealt += len(faults)
    return rounds


def each_cut():
    """Each kind of cut from each peer, at services that have traffic whatever the others do."""
    paths = ((COLLECTOR.name, MONGODB), (OPTIMIZER.name, NATS), (BRAIN.name, CLIENTS))
    return [
        Round([Fault(kind, role, peer=peer) for role, peer in paths], 0.5, until_felt=True)
        for kind in CUTS
    ]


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
