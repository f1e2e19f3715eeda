"""The cluster that KUBECONFIG gives, through kubectl."""

import json
from dataclasses import dataclass

import yaml

from tests.support.deployed import START_SECONDS, output_of
from tests.support.waiting import wait_for

SYSTEM = "trimtab-system"
# How long a pod may take to start, or a controller to act, on two busy cores.
POD_SECONDS = 180


@dataclass(frozen=True)
class Kubectl:
    namespace: str

    def __call__(self, *arguments, stdin=None, check=True):
        return output_of(
            "kubectl", f"--namespace={self.namespace}", *arguments, stdin=stdin, check=check
        )

    def apply(self, *documents):
        """Each is a dictionary, or YAML."""
        texts = [each if isinstance(each, str) else yaml.safe_dump(each) for each in documents]
        self("apply", "--filename=-", stdin="\n---\n".join(texts))

    def get(self, kind, name):
        """None if there is no such object."""
        return json.loads(self("get", kind, name, "--ignore-not-found", "--output=json") or "null")

    def find(self, kind, labels=""):
        return json.loads(self("get", kind, f"--selector={labels}", "--output=json"))["items"]

    def wait_for(self, condition, *, ignoring=(), seconds=POD_SECONDS):
        """`wait_for` at a pace that leaves the cores to the cluster."""
        return wait_for(condition, ignoring=ignoring, seconds=seconds, pause=1)

    def pods_of(self, process):
        """The names of a Trimtab process's pods, without those on their way out."""
        pods = self.find("pods", f"app.kubernetes.io/name={process}")
        return [p["metadata"]["name"] for p in pods if "deletionTimestamp" not in p["metadata"]]

    def leader_of(self, process, work):
        """The pod that last began to lead `work`."""

        def latest():
            claims = [
                (line.split()[0], pod)
                for pod in self.pods_of(process)
                for line in self("logs", pod, "--timestamps", check=False).splitlines()
                if line.endswith(f"leading {work}")
            ]
            return claims and max(claims)[1]

        return self.wait_for(latest)

    def wait_until_ready(self):
        """Until each Deployment and StatefulSet has all its pods, current and ready."""
        for name in self("get", "statefulsets,deployments", "--output=name").split():
            self("rollout", "status", name, f"--timeout={START_SECONDS}s")

    def describe(self):
        """What someone looking into a failure would ask for first."""
        parts = [self("get", "pods,jobs", check=False)]
        parts.append(self("get", "events", "--field-selector=type=Warning", check=False))
        for pod in self("get", "pods", "--output=name", check=False).split():
            if "mongodb" not in pod:
                parts.append(self("logs", pod, "--prefix", "--tail=25", check=False))
        return "\n".join(parts)


def minimal_crd(api_version, kind):
    """Stands in for an operator's. With no status subresource, a test can set all of an object."""
    (group, version), plural = api_version.split("/"), f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }
