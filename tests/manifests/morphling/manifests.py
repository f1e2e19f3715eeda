"""A small manifest for tests to vary."""

import re

import yaml

EXPERIMENT = """\
apiVersion: morphling.kubedl.io/v1alpha1
kind: ProfilingExperiment
metadata:
  name: resnet
  labels: {team: "7"}
spec:
  objective: {type: maximize, objectiveMetricName: qps}
  algorithm: {algorithmName: grid}
  maxNumTrials: 4
  tunableParameters:
    - category: env
      parameters:
        - name: batch.size
          parameterType: discrete
          feasibleSpace: {list: ["2", "16", "0.10"]}
  servicePodTemplate:
    template:
      spec:
        containers:
          - name: server
            image: example/server:v1
            env: [{name: BATCH_SIZE, value: "1"}]
  clientTemplate:
    spec:
      template:
        spec:
          containers:
            - name: client
              image: example/client
"""
SERVER = "spec.servicePodTemplate.template.spec.containers[0]"
CLIENT = "spec.clientTemplate.spec.template.spec.containers[0]"
PARAMETER = "spec.tunableParameters[0].parameters[0]"


def changed(changes=()):
    """The manifest with the value at each path replaced, or with None removed."""
    document = yaml.safe_load(EXPERIMENT)
    for path, value in dict(changes).items():
        *steps, last = [int(s) if s.isdigit() else s for s in re.findall(r"[^.\[\]]+", path)]
        parent = document
        for step in steps:
            parent = parent[step]
        if value is None:
            del parent[last]
        else:
            parent[last] = value
    return document


def group(category, name, *values):
    parameter = {"name": name, "parameterType": "discrete", "feasibleSpace": {"list": [*values]}}
    return {"category": category, "parameters": [parameter]}


def dumped(document):
    return yaml.safe_dump(document).encode()
