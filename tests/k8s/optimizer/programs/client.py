"""Counts what ten requests bring, and saves that where Morphling's clients do.

With HOLD, it waits for the file /tmp/go before it saves.
"""

import asyncio
import os
import time
from pathlib import Path
from urllib.request import urlopen

from trimtab_cli.load.trial import Trial

url = f"http://{os.environ['ServiceName']}/{os.environ['RequestTemplate']}"  # noqa: SIM112
count = sum(len(urlopen(url).read()) for _ in range(10))
print(f"counted {count}")
while "HOLD" in os.environ and not Path("/tmp/go").exists():
    time.sleep(0.2)
asyncio.run(Trial.find(os.environ).save({"qps": count}, patience=300))
print("saved")
