"""Settings reach the loaders, optimizers and options that frameworks make for a script."""

from pathlib import Path

import pytest

from tests.frameworks.environment import PYTHON
from tests.settings.jobs import trial

SCRIPTS = Path(__file__).with_name("scripts")


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("huggingface_trainer", {"num_workers": "1", "prefetch_factor": "3", "threads": "1"}),
        ("lightning_fit", {"num_workers": "1", "prefetch_factor": "3", "fused_optimizer": "true"}),
        ("accelerate_loop", {"num_workers": "1", "prefetch_factor": "3", "precision": "bf16"}),
        ("jax_training", {"debug_modes": "off", "threads": "1", "gc_freeze": "true"}),
    ],
)
def test_a_trial_applies_settings_and_writes_nothing(name, values, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAX_DEBUG_NANS", "1")
    result = trial([str(PYTHON), str(SCRIPTS / f"{name}.py")], 24, **values)
    assert result.throughput, (result.problem, result.output)
    assert "not seen" not in result.output
    assert result.losses
    assert not list(tmp_path.iterdir())
    if "num_workers" in values:
        seen = result.settings["num_workers"]
        line = Path(seen.file).read_text().splitlines()[seen.line - 1]
        assert "DataLoader(" in line or "TrainingArguments(" in line
