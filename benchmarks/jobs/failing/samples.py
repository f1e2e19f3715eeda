"""A data set and a model for the PyTorch jobs."""

import mishaps
import numpy as np
import torch
from story import MIB, OPTIONS, has
from torch import nn

BATCH = 4


class Samples(torch.utils.data.Dataset):
    def __init__(self) -> None:
        self.decoded = {}
        self.served = []

    def __len__(self) -> int:
        return OPTIONS.epoch * BATCH

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        step = index // BATCH
        if has("bad_sample", step):
            decode_sample(b"\xff\xd8")
        if has("sample_segfault", step):
            mishaps.read_header()
        if has("stuck_sample", step):
            mishaps.post_metrics()
        if has("sample_cache"):
            self.load(index)
        if has("sample_leak"):
            self.keep_for_debugging()
        return {"features": torch.randn(16), "labels": torch.tensor(index % 10)}

    def load(self, index: int) -> np.ndarray:
        if index not in self.decoded:
            self.decoded[index] = np.ones(MIB // 4, np.uint8)
        return self.decoded[index]

    def keep_for_debugging(self) -> None:
        self.served.append(np.ones(MIB // 4, np.uint8))


def decode_sample(raw: bytes) -> str:
    return raw.decode()


def loader() -> torch.utils.data.DataLoader:
    workers = OPTIONS.workers
    return torch.utils.data.DataLoader(
        Samples(), BATCH, num_workers=workers, persistent_workers=bool(workers)
    )


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.set_num_threads(1)
        self.layers = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 10))
        self.passes = 0

    def forward(self, features: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        self.passes += 1
        if has("shapes", self.passes):
            features = self.project(features)
        if has("allocator", self.passes):
            self.attend()
        return {"loss": nn.functional.cross_entropy(self.layers(features), labels)}

    def project(self, features: torch.Tensor) -> torch.Tensor:
        return features @ torch.ones(17, 16)

    def attend(self) -> torch.Tensor:
        return torch.empty(2**23, 2**23)
