"""Batch inference: a loop with no optimizer."""

import json
from pathlib import Path

import torch
from chores import free_memory
from loading import training_loader
from meter import VOCABULARY, Meter, parse_options
from model import LanguageModel


def load_vocabulary(path: Path) -> dict[int, str]:
    return {number: word for word, number in json.loads(path.read_text()).items()}


def decode_spans(logits: torch.Tensor, words: dict[int, str]) -> list[tuple[int, str, float]]:
    spans = []
    for position, scores in enumerate(logits):
        confidence, token = scores.softmax(-1).max(-1)
        if confidence.item() > 1 / VOCABULARY:
            spans.append((position, words[token.item()], confidence.item()))
    return spans


def main() -> None:
    options = parse_options()
    meter = Meter(options)
    model, loader = LanguageModel(meter).eval(), training_loader(meter)
    vocabulary = options.out / "vocabulary.json"
    vocabulary.write_text(json.dumps({f"word{number}": number for number in range(8000)}))
    words = load_vocabulary(vocabulary)
    with torch.inference_mode(), (options.out / "predictions.jsonl").open("w") as results:
        while not meter.is_over:
            for batch in loader:
                meter.begin()
                logits = model(batch["input_ids"])
                meter.end(batch["input_ids"].numel(), logits[0, 0, 0].item())
                for _ in meter.rounds("reread_file"):
                    words = load_vocabulary(vocabulary)
                for _ in meter.rounds("postprocessing"):
                    results.write(json.dumps(decode_spans(logits[0], words)[:1]) + "\n")
                for _ in meter.rounds("gc_collect"):
                    free_memory()
                answers = [words[token] for token in logits[:, -1].argmax(-1).tolist()]
                results.write(json.dumps(answers) + "\n")
                if meter.is_over:
                    break


if __name__ == "__main__":
    main()
