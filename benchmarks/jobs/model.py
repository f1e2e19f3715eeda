"""A small causal transformer."""

import torch
from meter import LONGEST, VOCABULARY, Meter
from torch import nn
from torch.nn import functional

_HEADS = 4


def build_mask(length: int) -> torch.Tensor:
    mask = torch.zeros(length, length, dtype=torch.bool)
    for row in range(length):
        for column in range(0, row + 1, 8):
            mask[row, column : min(column + 8, row + 1)] = True
    return mask


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.project = nn.Linear(width, 3 * width)
        self.mix = nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        heads = self.project(self.norm(hidden)).unflatten(-1, (3, _HEADS, -1))
        attended = functional.scaled_dot_product_attention(*heads.permute(2, 0, 3, 1, 4), mask)
        hidden = hidden + self.mix(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed(hidden)


class LanguageModel(nn.Module):
    def __init__(self, meter: Meter) -> None:
        super().__init__()
        options = meter.options
        torch.set_num_threads(options.threads)
        torch.manual_seed(options.seed)
        # `deepcopy` passes over a function, and could not copy the meter.
        self.rounds = lambda fault: meter.rounds(fault)
        self.tokens = nn.Embedding(VOCABULARY, options.width)
        self.positions = nn.Embedding(LONGEST, options.width)
        self.blocks = nn.ModuleList(Block(options.width) for _ in range(options.layers))
        self.head = nn.Linear(options.width, VOCABULARY)

    def forward(self, input_ids: torch.Tensor) -> torch.Tensor:
        length = input_ids.shape[1]
        mask = torch.ones(length, length, dtype=torch.bool).tril()
        for _ in self.rounds("python_in_forward"):
            mask = build_mask(length)
        hidden = self.tokens(input_ids) + self.positions(torch.arange(length))
        for block in self.blocks:
            hidden = block(hidden, mask)
        return self.head(hidden)


def token_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())
