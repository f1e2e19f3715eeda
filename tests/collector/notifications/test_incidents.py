from datetime import UTC, datetime
from pathlib import Path

import pytest
import yaml

from trimtab_collector.notifications.decisions import incident
from trimtab_collector.notifications.decisions.message import as_text, message_of
from trimtab_core.access.sign_in import console_url
from trimtab_present.events import event_details
from trimtab_protos.trimtab.collector import v1 as api

NOW = datetime.now(UTC)


def ended(run_id, finding_id="a", state="failed", slurm_id="", job="team/train", **finding):
    run = api.Run(run_id, job, "uid", 1, state, allocation=api.Allocation("slurm", slurm_id))
    found = [api.Finding("crash", id=finding_id, **finding)]
    return incident.of_ending(run, api.Diagnosis("", job, "uid", run_id, 1, findings=found), NOW)


def test_an_arrays_tasks_that_fail_alike_are_one_incident():
    assert ended("r1", slurm_id="7_1").id == ended("r2", slurm_id="7_2").id
    assert ended("r1", slurm_id="7_1").id != ended("r2", "another", slurm_id="7_2").id
    assert ended("r1", slurm_id="7_1").id != ended("r2", slurm_id="8_1").id
    assert ended("r1", slurm_id="7").id != ended("r2", slurm_id="7").id


def test_a_failure_is_told_though_the_run_was_once_taken_for_lost():
    assert ended("r", state="lost").id != ended("r").id == ended("r", state="oom_killed").id


@pytest.mark.parametrize(
    ("cause", "is_told"), [("timed_out", True), ("cancelled", False), ("interrupted", False)]
)
def test_an_end_on_purpose_is_not_told(cause, is_told):
    assert incident.is_worth_telling(api.Run(failure=api.Failure(cause))) == is_told


@pytest.mark.parametrize(
    "markup",
    ["@everyone", "@**all**", "<!channel>", "<@U1>", "<users/all>", "<at>a</at>", "](b)", "\n# a"],
)
def test_users_text_is_no_markup(markup):
    assert markup not in as_text(f"a{markup}", 100)


def test_the_longest_message_fits_a_chat_with_its_link():
    hosts = [f"{number}{'h' * 200}" for number in range(500)]
    long = ended("r", job=f"team/{'j' * 253}", summary="s" * 9000, advice="a" * 9000, hosts=hosts)
    message = message_of(long, "https://trimtab.example.com")
    assert len(message.text) < 2000
    assert message.link in message.body


def test_a_message_without_a_link_says_how_to_get_one():
    message = message_of(ended("r"), None)
    assert message.link == ""
    assert "TRIMTAB_CONSOLE_URL" in message.text


def test_the_event_of_a_hang_is_not_worded_as_a_slowdown():
    event = {"type": "job.degraded", "data": {"trigger": "hang", "first_step": 51}}
    assert event_details(event) == "it stands still"


def test_compose_links_to_the_port_at_which_it_publishes_the_console(monkeypatch):
    services = yaml.safe_load((Path(__file__).parents[3] / "docker-compose.yml").read_text())
    collector, console = (services["services"][n] for n in ("metrics-collector", "trimtab-console"))
    monkeypatch.setenv("TRIMTAB_CONSOLE_URL", "")
    monkeypatch.setenv("TRIMTAB_CONSOLE_ADDR", collector["environment"]["TRIMTAB_CONSOLE_ADDR"])
    assert console_url() == f"http://{console['ports'][0].rpartition(':')[0]}"
