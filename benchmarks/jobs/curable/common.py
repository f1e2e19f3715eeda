"""What these scripts share: flags for the cures that an owner would make by hand, and a stopwatch.

Each script does a fixed amount of work, so that whole runs can be compared.
"""

import argparse
import gc
import json
import os
import time
import zlib

import numpy as np

SIDE = 32
CLASSES = 10
ROWS = 16
_PHOTO_SIDE = 320
_STORE_SECONDS = 0.003


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser()
    add = parser.add_argument
    add("--steps", type=int, required=True)
    add("--data", choices=("memory", "compressed", "remote"), default="memory")
    add("--collect", action="store_true", help="collect garbage after every fifth step")
    add("--workers", type=int, default=0)
    add("--threads", type=int, default=1)
    add("--freeze", type=int, default=0, help="1 freezes what start-up has allocated")
    add("--debug", type=int, default=0, help="1 turns on the framework's debug mode")
    return parser.parse_args()


class Pictures:
    """Small pictures, which are at hand, are decoded from larger ones, or come from a store."""

    def __init__(self, options: argparse.Namespace, ranks: int = 1) -> None:
        chance = np.random.default_rng(0)
        self.source, self.count = options.data, options.steps * ROWS * ranks
        photos = chance.integers(0, 16, (32, 3, _PHOTO_SIDE, _PHOTO_SIDE), dtype=np.uint8)
        self.files = [zlib.compress(photo.tobytes(), 1) for photo in photos]
        self.small = [shrink(photo) for photo in photos]

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> dict[str, np.ndarray | int]:
        at = index % len(self.files)
        if self.source == "remote":
            time.sleep(_STORE_SECONDS)
        pixels = decode(self.files[at]) if self.source == "compressed" else self.small[at]
        return {"pixel_values": pixels, "labels": at % CLASSES}


def decode(file: bytes) -> np.ndarray:
    photo = np.frombuffer(zlib.decompress(file), np.uint8)
    return shrink(photo.reshape(3, _PHOTO_SIDE, _PHOTO_SIDE))


def shrink(photo: np.ndarray) -> np.ndarray:
    stride = _PHOTO_SIDE // SIDE
    return photo[:, ::stride, ::stride].astype(np.float32) / 16


class Progress:
    """Prints the time from the end of the first step to the end of the last."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.steps, self.began = options, 0, 0.0
        if options.freeze:
            gc.freeze()

    def step_ended(self) -> None:
        self.steps += 1
        if self.options.collect and self.steps % 5 == 0:
            gc.collect()
        if self.steps == 1:
            self.began = time.perf_counter()
        if self.steps == self.options.steps and os.environ.get("RANK", "0") == "0":
            print(json.dumps({"training_seconds": time.perf_counter() - self.began}), flush=True)
