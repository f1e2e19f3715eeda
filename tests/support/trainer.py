"""A training loop that uses every kind of span, and steps until its standard input closes."""

import json
import select
import sys
from itertools import count

import trimtab

STEP_SECONDS = 0.01


def main():
    job = trimtab.init()
    print(job.run_id, flush=True)
    steps = 0
    for _ in job.iterate(count()):
        with job.step():
            with job.forward():
                stop = select.select([sys.stdin], [], [], STEP_SECONDS)[0]
            with job.communication("all_reduce"):
                pass
        with job.checkpoint():
            pass
        steps += 1
        if stop:
            break
    job.finish(timeout=30)
    print(json.dumps({"steps": steps, "dropped": job.dropped}))


if __name__ == "__main__":
    main()
