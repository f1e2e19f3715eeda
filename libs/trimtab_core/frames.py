"""What the probe and the analysis both know of a sampled stack."""

from typing import NamedTuple

# A frame's library, where it is no installed package. The user's own frames have none.
PYTHON = "python"
NATIVE = "native"

# Bits of a sample's state. The thread was running Python, and not compiled code or a wait.
INTERPRETING = 1
# A device had work queued, so the thread's time was not lost.
DEVICE_BUSY = 2
# The step is between its forward and backward passes, where the loss is worked out.
AFTER_FORWARD = 4
# It is between its backward pass and the optimizer, where gradients are averaged and clipped.
AFTER_BACKWARD = 8
# It was in a loop of the user's, making calls that last only microseconds.
LOOPING = 16


class Frame(NamedTuple):
    """The fields of the message `Frame`, in a form that can be hashed."""

    function: str
    file: str
    line: int
    library: str
    name: str
