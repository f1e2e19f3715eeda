"""A loop of no framework, whose steps Trimtab cannot see."""

import mishaps
import numpy as np
from story import OPTIONS, wait_for_device


def main() -> None:
    mishaps.at_start_up()
    weights = np.ones(16)
    for step in range(1, OPTIONS.steps + 1):
        weights -= 0.01 * weights
        wait_for_device()
        mishaps.after_step(step)


if __name__ == "__main__":
    main()
