"""Benchmarks whose jobs are shell scripts."""

import yaml

API_VERSION = "cpe.cogadvisor.io/v1"


def job_spec(script, **job):
    """`script` may hold template actions, and no line break."""
    return (
        "".join(f"{key}: {value}\n" for key, value in job.items())
        + "template:\n  spec:\n    containers:\n    - name: main\n      image: shell\n"
        + f"      command:\n      - sh\n      - -c\n      - |\n        {script}\n"
    )


def items(**values):
    return [{"name": name, "values": list(map(str, each))} for name, each in values.items()]


def benchmark(name, script="echo score=1", *, iteration=None, **spec):
    namespace, _, name = name.rpartition("/")
    spec = {
        "benchmarkOperator": {"name": "none"},
        "benchmarkSpec": job_spec(script),
        "parserKey": "pairs:score",
        "iterationSpec": iteration or {},
        **spec,
    }
    metadata = {"name": name, "namespace": namespace or "default"}
    document = {"apiVersion": API_VERSION, "kind": "Benchmark", "metadata": metadata, "spec": spec}
    return yaml.safe_dump(document).encode()


def operator(name, **spec):
    namespace, _, name = name.partition("/")
    spec = {"apiVersion": "kubeflow.org/v1", "kind": "MPIJob", "deploySpec": {}, **spec}
    metadata = {"name": name, "namespace": namespace}
    return yaml.safe_dump(
        {"apiVersion": API_VERSION, "kind": "BenchmarkOperator", "metadata": metadata, "spec": spec}
    ).encode()
