import pytest

from trimtab.errors import InvalidInputError
from trimtab_experiments.workload import Container, Pod, Workload
from trimtab_optimizer.runners.machine.launches import Launcher, expand

SETTING = {"host:5000/model": "serve 'any tag'", "host:5000/model:v2": "serve v2"}


@pytest.mark.parametrize(
    ("image", "command", "own", "words"),
    [
        ("host:5000/model:v1", [], {}, ["serve", "any tag", "-a", "-t"]),
        ("host:5000/model@sha256:0", [], {}, ["serve", "any tag", "-a", "-t"]),
        ("host:5000/model:v2", [], {}, ["serve", "v2", "-a", "-t"]),
        ("host:5000/model:v2", [], {"host:5000/model": "mine"}, ["mine", "-a", "-t"]),
        ("host:5000/model:v2", ["/in/image"], {}, ["serve", "v2", "-t"]),
        ("other", ["python"], {}, ["python", "-a", "-t"]),
    ],
)
def test_an_image_is_mapped_to_a_command(image, command, own, words):
    container = Container("c", command, ["-a"], ["-t"], image)
    workload = Workload("a/b", "uid", Pod([container]), images=own)
    assert Launcher(SETTING, []).words(workload, container, {}) == words


def test_without_a_caller_a_trial_sees_little_of_the_services_environment(monkeypatch):
    monkeypatch.setenv("CLOUD_KEY", "secret")
    container = Container("c", ["true"])
    environment = Launcher({}, []).environment(Workload("a/b", "", Pod([container])), container, {})
    assert "PATH" in environment
    assert "CLOUD_KEY" not in environment


def test_references_expand_as_in_kubernetes_but_not_without_bound():
    assert expand("$(A) $$(A) $(B) $A", {"A": "$(A)1"}) == "$(A)1 $(A) $(B) $A"
    with pytest.raises(InvalidInputError, match="expands to more"):
        expand("$(A)" * 1000, {"A": "x" * 1000})
