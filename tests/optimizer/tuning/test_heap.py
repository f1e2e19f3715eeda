import subprocess
import sys

# In a process of its own, since it changes how that allocates.
SCRIPT = """
import asyncio, gc, weakref
from trimtab_optimizer.tuning.heap import Heap

class Study:
    def __init__(self, size):
        self.itself, self.data = self, b"x" * size

async def main():
    gc.disable()
    heap = Heap()
    for size in (10, 50 * 2**20):
        study = weakref.ref(Study(size))
        await heap.tidy()
        print("kept" if study() else "freed")

asyncio.run(main())
"""


def test_cycles_are_freed_once_the_process_has_grown():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert output.split() == ["kept", "freed"]
