"""The data set and the loaders of the PyTorch scripts."""

import os
import warnings
from collections.abc import Iterator

import numpy as np
import torch
from meter import ROWS, Meter
from text import augment, bucket_by_length, load_index, make_corpus
from torch.utils.data import DataLoader, Dataset, Sampler

Batch = dict[str, torch.Tensor]
LOADER_FAULTS = ("slow_getitem", "slow_collate", "epoch_stall")

warnings.filterwarnings("ignore", "Creating a tensor from a list of numpy")


def rows_loaded(meter: Meter) -> int:
    options = meter.options
    return 2 * ROWS if options.inputs == "larger" or options.fault == "larger_batches" else ROWS


class Documents(Dataset):
    def __init__(self, meter: Meter) -> None:
        options = meter.options
        self.meter = meter
        self.corpus = make_corpus(
            options.epoch_steps * rows_loaded(meter), options.seed + meter.rank
        )
        self.opened_in = os.getpid()
        meter.blames_gaps |= options.workers > 0 and options.fault in LOADER_FAULTS

    def __len__(self) -> int:
        return len(self.corpus)

    def __getitem__(self, index: int) -> np.ndarray:
        if self.opened_in != os.getpid():
            self.opened_in = os.getpid()
            for _ in self.meter.rounds("epoch_stall", self.meter.options.epoch_steps):
                self.offsets = load_index()
        tokens = self.corpus[index]
        for _ in self.meter.batch_rounds("slow_getitem", 1 / ROWS):
            tokens = augment(self.corpus[index])
        return tokens


class Shuffled(Sampler):
    def __init__(self, documents: Documents) -> None:
        self.documents = documents

    def __len__(self) -> int:
        return len(self.documents)

    def __iter__(self) -> Iterator[int]:
        meter = self.documents.meter
        if not meter.options.workers:
            for _ in meter.rounds("epoch_stall", meter.options.epoch_steps):
                self.buckets = bucket_by_length(self.documents.corpus)
        yield from torch.randperm(len(self)).tolist()


def pad_batch(rows: list[np.ndarray]) -> torch.Tensor:
    longest = max(len(row) for row in rows)
    return torch.tensor([np.pad(row, (0, longest - len(row))) for row in rows])


class Collator:
    def __init__(self, meter: Meter) -> None:
        self.meter = meter

    def __call__(self, rows: list[np.ndarray]) -> Batch:
        tokens = torch.from_numpy(np.stack(rows))
        for _ in self.meter.batch_rounds("slow_collate"):
            tokens = pad_batch(rows)
        count, length = self.meter.shape()
        return {
            "input_ids": tokens[:count, :length].contiguous(),
            "labels": tokens[:count, 1 : length + 1].contiguous(),
        }


def training_loader(meter: Meter) -> DataLoader:
    documents, workers = Documents(meter), meter.options.workers
    return DataLoader(
        documents,
        batch_size=rows_loaded(meter),
        sampler=Shuffled(documents),
        collate_fn=Collator(meter),
        num_workers=workers,
        multiprocessing_context="fork" if workers else None,
    )


def validation_rows(meter: Meter) -> list[np.ndarray]:
    batches = 30 if meter.options.fault == "evaluation" else 6
    return list(make_corpus(batches * ROWS, seed=999))


def validation_loader(meter: Meter) -> DataLoader:
    rows = torch.from_numpy(np.stack(validation_rows(meter)))
    return DataLoader([{"input_ids": row[:64], "labels": row[1:65]} for row in rows], ROWS)
