"""A census in a real loader worker reaches the data set, which no global variable holds."""

import subprocess
import sys

import pytest

_SCRIPT = """
import torch
from trimtab.probe.containers import Census, of_worker

class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.served = [torch.ones(2**18)]
    def __len__(self):
        return 1
    def __getitem__(self, index):
        earlier = Census(of_worker())
        self.served.append(torch.ones(2**18, requires_grad=True) * 2)
        holder = Census(of_worker()).holder_of(2**20, earlier)
        return f"{holder.name} {holder.keeps_graphs}"

def main():
    data = torch.utils.data.Subset(Samples(), [0])
    print(*torch.utils.data.DataLoader(data, batch_size=None, num_workers=1))

if __name__ == "__main__":
    main()
"""


@pytest.mark.slow
def test_a_workers_data_set_is_searched(tmp_path):
    (script := tmp_path / "train.py").write_text(_SCRIPT)
    assert subprocess.check_output([sys.executable, script], text=True) == "Samples.served True\n"
