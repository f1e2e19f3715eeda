"""Takes the secrets out of an experiment, and puts them back for a trial.

A numbered mark, such as __SECRET_1__, takes the place of each. Unlike asterisks, it is a plain
word in YAML and in a shell, and two values that differ stay different.
"""

import itertools
import re
from dataclasses import dataclass, field, replace

from trimtab_core.caller import environment_of
from trimtab_core.errors import InvalidInputError
from trimtab_core.masking import Masker, secrets_in
from trimtab_experiments.spec import spec_of
from trimtab_manifests.cpe.operators import without_password
from trimtab_protos.trimtab.optimizer import v1 as api

_MARK = re.compile(r"__SECRET_[0-9]{1,6}__")
_VALUE_IN_EXPRESSION = re.compile(r""""[^"]*"|'[^']*'|\w+""")


@dataclass(frozen=True)
class Secrets:
    caller: api.Caller = field(default_factory=api.Caller, repr=False)
    by_mark: dict[str, str] = field(default_factory=dict, repr=False)

    @property
    def is_empty(self) -> bool:
        return not (self.caller.environment or self.by_mark)

    def masker(self) -> Masker:
        """Masks these secrets in what a trial prints, and in messages about it."""
        return Masker(self.known())

    def revealed(self, experiment: api.Experiment) -> api.Experiment:
        if not self.by_mark:
            return experiment
        return replace(experiment, spec=_rewritten(spec_of(experiment), _Revealer(self.by_mark)))

    def revealed_trial(self, trial: api.Trial) -> api.Trial:
        return replace(trial, values=_values(trial.values, _Revealer(self.by_mark)))

    def marked_values(self, values: dict[str, str]) -> dict[str, str]:
        """A trial's values with each secret replaced by its mark."""
        marks = {secret: mark for mark, secret in self.by_mark.items()}
        return _values(values, Masker(marks, lambda secret: marks.get(secret, secret)))

    def known(self) -> set[str]:
        return {*self.by_mark.values(), *secrets_in((), environment_of(self.caller))}


def marks_in(spec: api.ExperimentSpec) -> list[str]:
    """The marks in a spec, in the order in which `withhold` meets them."""
    finder = _Revealer({})
    _rewritten(spec, finder)
    return list(finder.met)


def refuse_marks(experiment: api.Experiment) -> None:
    spec = spec_of(experiment)
    if marks := marks_in(spec):
        raise InvalidInputError(
            f"{'command' if spec.command else 'manifest'}: {marks[0]} stands for a secret that "
            "was masked; put the secret itself in its place"
        )


def withhold(
    experiment: api.Experiment, given: Secrets, stored: api.Experiment | None = None
) -> tuple[api.Experiment, Secrets]:
    """The experiment as it may be recorded, and `given` plus the secrets taken out of it.

    Secrets that `given` has already keep their marks. If those of a `stored` version of the
    experiment are lost, its marks are given out again in their order, so that the two can match.
    """
    spec, marks = spec_of(experiment), {secret: mark for mark, secret in given.by_mark.items()}
    lost = [m for m in marks_in(spec_of(stored)) if m not in given.by_mark] if stored else []
    numbered = (f"__SECRET_{number}__" for number in itertools.count(1))
    taken = {*given.by_mark, *lost}
    unused = itertools.chain(lost, (each for each in numbered if each not in taken))

    def mark(secret: str) -> str:
        if secret not in marks:
            marks[secret] = next(unused)
        return marks[secret]

    # A secret that one place gives away is masked in all the others too.
    known = given.known()

    def learn(secret: str) -> str:
        known.add(secret)
        return secret

    _rewritten(spec, Masker(replace=learn))
    marked = _rewritten(spec, Masker(known, mark))
    secrets = replace(given, by_mark={mark: secret for secret, mark in marks.items()})
    notes = list(map(secrets.masker().text, experiment.notes))
    return replace(experiment, spec=marked, notes=notes), secrets


def masked_plan(plan: api.Expansion) -> api.Expansion:
    """Nothing is run from a plan, so its secrets become asterisks and need no marks."""
    masker = Masker()
    plan.notes = list(map(masker.text, plan.notes))
    plan.parameters = _parameters(plan.parameters, masker)
    for run in plan.runs:
        run.values, run.labels = _values(run.values, masker), _values(run.labels, masker)
        run.spec = masker.json(run.spec)
    return plan


def masked_operator(operator: api.Operator) -> api.Operator:
    """An install reads the operator's resource, so the stored copy needs no secret."""
    masker = Masker()
    return replace(
        operator,
        manifest=masker.json(without_password(operator).manifest),
        crd_urls=list(map(masker.text, operator.crd_urls)),
        yaml_urls=list(map(masker.text, operator.yaml_urls)),
    )


class _Revealer(Masker):
    """Visits the same places as a `Masker`, and replaces each mark by its secret."""

    def __init__(self, secrets: dict[str, str]) -> None:
        super().__init__()
        self._secrets = secrets
        self.met: dict[str, None] = {}

    def text(self, text: str) -> str:
        self.met |= dict.fromkeys(_MARK.findall(text))
        return _MARK.sub(lambda match: self._secrets.get(match[0], match[0]), text)

    def named(self, name: str, value: str) -> str:
        return self.text(value)


def _rewritten(spec: api.ExperimentSpec, masker: Masker) -> api.ExperimentSpec:
    manifest, command = masker.json(spec.manifest), spec.command
    command = replace(command, words=masker.command(command.words)) if command else None
    if command and command.server:
        command.server = replace(command.server, words=masker.command(command.server.words))
    return replace(
        spec,
        manifest=manifest,
        command=command,
        parameters=_parameters(spec.parameters, masker),
        baseline=_values(spec.baseline, masker),
        images={image: masker.text(line) for image, line in sorted(spec.images.items())},
        where=[_expression(rule, masker) for rule in spec.where],
        price=_expression(spec.price, masker),
    )


def _expression(text: str, masker: Masker) -> str:
    """Only its texts and its bare words are masked, each alone, so that it keeps its meaning."""
    return _VALUE_IN_EXPRESSION.sub(lambda match: masker.text(match[0]), text)


def _parameters(parameters: list[api.Parameter], masker: Masker) -> list[api.Parameter]:
    return [
        replace(each, choices=[masker.named(each.name, choice) for choice in each.choices])
        for each in parameters
    ]


def _values(values: dict[str, str], masker: Masker) -> dict[str, str]:
    return {name: masker.named(name, value) for name, value in values.items()}
