"""Settings reach the loaders, optimizers and options that frameworks make for a script."""

from pathlib import Path

import pytest

from tests.frameworks.environment import PYTHON
from tests.settings.jobs import trial
from trimtab.settings import SETTINGS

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


def test_a_job_under_hugging_faces_trainer_is_told_to_edit_its_arguments(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (SCRIPTS / "huggingface_trainer.py").read_text()
    Path("train.py").write_text(text.replace("num_train_epochs=2", "num_train_epochs=1"))
    result = trial([str(PYTHON), "train.py"], 10, guard_files=False)
    assert result.throughput, (result.problem, result.output)
    wanted = {"num_workers": "2", "batch_size": "8", "fused_optimizer": "true", "compile": "true"}
    for name, value in wanted.items():
        assert SETTINGS[name].edit(value, result.settings[name]).endswith("to TrainingArguments.")
    # With one epoch, there is no start of a second that the trial could have missed.
    assert not any("first epoch" in note for note in result.throughput.notes)
