"""The table of `trimtab jobs`."""

from datetime import UTC, datetime

import pytest

from trimtab_cli.commands.jobs import _cells
from trimtab_protos.trimtab.collector.v1 import Run


@pytest.mark.parametrize(("exit_code", "shown"), [(3, "failed (3)"), (None, "failed")])
def test_a_failed_run_shows_its_exit_status_if_it_has_one(exit_code, shown):
    """A Kubernetes job that is deleted early, or runs out of time, has none."""
    run = Run(state="failed", exit_code=exit_code, attempt=1, started_at=datetime.now(UTC))
    assert _cells(run)[0].text == shown
