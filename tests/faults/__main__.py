"""The long form: `python -m tests.faults [--replicated] [--faults N] [--seed N]`."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tests.faults.campaign import Campaign
from tests.faults.installation import Installation
from tests.faults.schedule import frozen_replicas, seeded_rounds

# The share of rounds that outlast a lease and every caller's deadline.
_LONG_SHARE = 0.1


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults")
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--replicated", action="store_true")
    asked = parser.parse_args()
    replicated = asked.replicated
    rounds = seeded_rounds(
        asked.seed,
        asked.faults,
        replicated=replicated,
        long_share=_LONG_SHARE,
        with_cuts=not replicated,
    )
    rounds += [frozen_replicas()] if replicated else []
    folder = Path(tempfile.mkdtemp(prefix="trimtab-faults-"))
    print(f"The logs are in {folder}, and stay there if anything fails.")
    with Installation(folder, replicated=replicated) as installation:
        print(f"NATS is {installation.nats_version()}.")
        campaign = Campaign(installation)
        campaign.run(rounds)
        problems = campaign.lasting_problems()
    print(campaign.summary(), *problems or ["Nothing was lost or repeated."], sep="\n")
    if problems:
        sys.exit(1)
    shutil.rmtree(folder)


main()
