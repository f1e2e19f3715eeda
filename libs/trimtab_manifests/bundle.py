"""One file of manifests, of any of the kinds that Trimtab accepts."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from trimtab_core.errors import InvalidInputError
from trimtab_core.terms import BENCHMARK
from trimtab_manifests.cpe import expansion
from trimtab_manifests.cpe.jobs import is_plain_job
from trimtab_manifests.cpe.manifest import Manifest, read_benchmark
from trimtab_manifests.cpe.operators import BUILT_IN, OPERATOR, read_operator
from trimtab_manifests.cpe.profiles import CONFIG_MAP, SearchSpace
from trimtab_manifests.morphling import manifest as morphling
from trimtab_manifests.morphling.expansion import expand_experiment
from trimtab_manifests.reading.documents import read_documents
from trimtab_manifests.reading.fields import Field
from trimtab_protos.trimtab.optimizer.v1 import Expansion, Operator
from trimtab_search.algorithms import BAYESIAN


@dataclass
class Bundle:
    experiments: list[morphling.Manifest] = field(default_factory=list)
    benchmarks: list[Manifest] = field(default_factory=list)
    operators: dict[str, Operator] = field(default_factory=dict)
    # The search-space files of a ConfigMap, for the benchmarks beside it.
    search_space: dict[str, str] = field(default_factory=dict)
    _expanders: list[Callable[[], Expansion]] = field(default_factory=list)

    @classmethod
    def read(cls, file: bytes) -> "Bundle":
        bundle, documents = cls(), read_documents(file)
        for number, document in enumerate(documents, 1):
            try:
                bundle._add(Field(document))
            except InvalidInputError as error:
                if len(documents) == 1:
                    raise
                raise InvalidInputError(f"document {number}: {error}") from None
        return bundle

    @property
    def names(self) -> list[str]:
        """The names of its experiments and benchmarks, which share one namespace."""
        return [each.name for each in self.experiments] + [each.name for each in self.benchmarks]

    def expand(self) -> list[Expansion]:
        """What each manifest would run, in the file's order."""
        return [expand() for expand in self._expanders]

    def _add(self, root: Field) -> None:
        if not isinstance(root.value, dict):
            root.refuse("a manifest must be a mapping with apiVersion, kind, metadata and spec")
        kind = root["kind"].choice((*morphling.KINDS, BENCHMARK, OPERATOR, CONFIG_MAP))
        earlier = len(self.operators)
        if kind == CONFIG_MAP:
            self._add_search_space(root)
        elif kind == OPERATOR:
            operator = read_operator(root)
            self.operators[operator.name] = operator
            namespace, _, name = operator.name.partition("/")
            self._expanders.append(lambda: Expansion(kind=OPERATOR, name=name, namespace=namespace))
        elif kind == BENCHMARK:
            self.benchmarks.append(read_benchmark(root))
            self._expanders.append(partial(self._expand_benchmark, self.benchmarks[-1]))
        else:
            self.experiments.append(morphling.read_manifest(root))
            self._expanders.append(partial(expand_experiment, self.experiments[-1]))
        names = self.names
        if len(set(names)) < len(names) or (kind == OPERATOR and len(self.operators) == earlier):
            root["metadata"]["name"].refuse("an earlier document has the same name")

    def _add_search_space(self, root: Field) -> None:
        if self.search_space:
            root["kind"].refuse("a file has one search space at most; merge the two")
        self.search_space = {key: text.text() for key, text in root["data"].required().entries()}
        try:
            found = SearchSpace(self.search_space)
        except InvalidInputError as error:
            root["data"].refuse(str(error))
        expanded = Expansion(
            kind=CONFIG_MAP,
            name=root["metadata"]["name"].text(),
            algorithm=BAYESIAN,
            space_size=int(found.space.size) if found.space.size < 2**63 else None,
            parameters=found.parameters,
        )
        self._expanders.append(lambda: expanded)

    def _expand_benchmark(self, manifest: Manifest) -> Expansion:
        is_built_in = manifest.operator.partition("/")[2] == BUILT_IN.name
        known = self.operators.get(manifest.operator, BUILT_IN if is_built_in else Operator())
        plain_jobs = is_plain_job(known.job_api_version, known.job_kind)
        return expansion.expand_benchmark(manifest, plain_jobs=plain_jobs)
