"""Under a real torchrun, whose other rank dies of the broken collective or is stopped."""

import sys
from pathlib import Path

import pytest

from tests.torch.forking import VARIABLES

pytestmark = pytest.mark.timeout(900)

TORCHRUN = ("-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1")
SCRIPT = Path(__file__).with_name("dying.py")


@pytest.mark.parametrize(("fault", "said"), [("exception", "ValueError"), ("segfault", "SIGSEGV")])
def test_the_line_in_a_loaders_worker_is_blamed(stack, client, name, fault, said):
    command = (sys.executable, *TORCHRUN, "--nproc-per-node", 2, SCRIPT, fault)
    done = stack.cli("run", "--name", name, "--", *command, env=VARIABLES, status=1)
    finding = client.diagnose(name).findings[0]
    assert (finding.cause, finding.ranks, finding.where[0].function) == ("crash", [1], "decode")
    assert said in finding.summary
    assert done.stderr.splitlines()[-2] == f"trimtab: {finding.summary}"
    (output,) = client.error_output(name, rank=1)
    assert "in decode" in output.text
