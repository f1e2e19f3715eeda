"""A trial that is killed halfway has trained on the job's own samples, and has used none up."""

from pathlib import Path

import pytest

from tests.settings.jobs import killed_halfway, script, snapshot

RESUMES = """
import os, random, torch
from torch.utils import data
class Table(data.Dataset):
    def __len__(self): return 10**5
    def __getitem__(self, index):
        with open("served.log", "a") as log:
            print(index, file=log)
        return torch.tensor([start + index, random.random()])
class Stream(data.IterableDataset):
    def __iter__(self):
        return (torch.tensor([index, 0.0]) for index in range(start, 10**5))
start = int(open("position").read())
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0)
loaders = data.DataLoader(Table(), 2), data.DataLoader(Stream(), 2)
for step, batches in enumerate(zip(*loaders), 1):
    model(torch.cat(batches)).sum().backward()
    optimizer.step()
    torch.save(model.state_dict(), "last.pt")
    with open("position", "w") as file:
        print(start + 2 * step, file=file)
    print("trained on", *torch.cat(batches)[:, 0].int().tolist(), flush=True)
    if step == 10:
        print("workers", *(each.num_workers for each in loaders))
        print("halfway", os.getpid(), flush=True)
"""


@pytest.mark.parametrize("victim", ["supervisor", "job"])
def test_samples_and_checkpoints_are_untouched(victim, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = script(RESUMES)
    for name, text in {"position": "500", "served.log": "499\n", "last.pt": "the user's"}.items():
        Path(name).write_text(text)
    before = snapshot(tmp_path)
    lines = killed_halfway(command, victim, "--set=num_workers=2", "--set=threads=1").splitlines()
    assert "workers 2 0" in lines
    assert [line for line in lines if line.startswith("trained on")] == [
        f"trained on {n} {n + 1} {n} {n + 1}" for n in range(500, 520, 2)
    ]
    assert snapshot(tmp_path) == before
