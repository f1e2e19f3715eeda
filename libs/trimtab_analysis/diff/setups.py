"""What two runs ran with that differs, and what is not known of either."""

from collections.abc import Iterator, Mapping

from trimtab_core.states import Fact
from trimtab_protos.trimtab.collector.v1 import SetupDifference

_ORDER = list(map(str, Fact))
# A run that has the first of these has been asked for all of them, so one that it lacks is absent.
_RECORDED_WITH = {
    Fact.PACKAGE: Fact.PYTHON,
    Fact.VARIABLE: Fact.CPUS,
    Fact.GPUS: Fact.CPUS,
    Fact.TUNED: Fact.CPUS,
}
_UNKNOWN = {
    Fact.COMMIT: ["commit"],
    Fact.PYTHON: ["Python", "packages"],
    Fact.CPUS: ["CPUs", "GPUs", "variables"],
}


def differences(old: Mapping[str, str], new: Mapping[str, str]) -> list[SetupDifference]:
    def is_known(name: str) -> bool:
        witness = _RECORDED_WITH.get(_kind(name), name)  # type: ignore[call-overload]
        return witness in old and witness in new

    names = sorted({*old, *new}, key=lambda name: ([*_ORDER, _kind(name)].index(_kind(name)), name))
    return [
        SetupDifference(name, old.get(name, ""), new.get(name, ""))
        for name in names
        if is_known(name) and old.get(name, "") != new.get(name, "")
    ]


def unknowns(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[str]:
    lacking: dict[str, list[str]] = {}
    for fact, words in _UNKNOWN.items():
        runs = [which for which, setup in (("old", old), ("new", new)) if fact not in setup]
        if runs:
            lacking.setdefault("either" if len(runs) > 1 else f"the {runs[0]}", []).extend(words)
    for runs_named, words in lacking.items():
        yield f"Not known for {runs_named} run: {', '.join(words)}."
    commit = new.get(Fact.COMMIT, "")
    if " " in commit and commit == old.get(Fact.COMMIT):
        yield f"Both runs are of commit {commit}, so their code may differ."


def _kind(name: str) -> str:
    return name if name in _ORDER else name.partition(" ")[0]
