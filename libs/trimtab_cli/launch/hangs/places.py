"""What well-known frames of the standard library and the frameworks say that a thread is doing."""

import re
from collections.abc import Callable

from trimtab_cli.launch.hangs.stacks import Stack
from trimtab_protos.trimtab.collector.v1 import PeerWait


def _anywhere(*patterns: str) -> Callable[[Stack], bool]:
    """A test for a frame that matches one of the patterns, as FILE:FUNCTION."""
    search = re.compile("|".join(patterns)).search
    return lambda stack: any(search(f"{each.file}:{each.function}") for each in stack.frames)


def _beneath_the_user(*patterns: str) -> Callable[[Stack], bool]:
    """The same, among the frames that the user's innermost one has called."""
    search = re.compile("|".join(patterns)).search

    def test(stack: Stack) -> bool:
        for frame in reversed(stack.frames):
            if not frame.library:
                break
            if search(f"{frame.file}:{frame.function}"):
                return True
        return False

    return test


starts_ranks = _anywhere(
    r"/torch/distributed/(launcher/|elastic/agent/)",
    r"/torch/multiprocessing/spawn\.py:(join|start_processes)",
    r"/deepspeed/launcher/",
    r"/accelerate/commands/",
)
is_in_a_debugger = _anywhere(
    r"/(pdb|bdb|code)\.py:(interaction|trace_dispatch|interact)$",
    r"pydevd\.py:_?do_wait_suspend",
    r"/debugpy/.*:wait_for_client",
    r"/(ipykernel|_pyrepl|IPython/terminal)/",
)
captures_a_trace = _anywhere(r"/trimtab/probe/capture\.py")
serves = _beneath_the_user(
    r":(serve_forever|handle_request|wait_for_termination)$",
    r"/socket\.py:accept$",
    r"/(uvicorn|gunicorn|hypercorn|waitress|tornado|gradio|zmq)/",
    r"/aiohttp/web\.py",
)
builds = _anywhere(
    r"^<frozen importlib",
    r"/torch/(_inductor|_dynamo)/.*:_?compile",
    r"/triton/(compiler|runtime/autotuner)",
    r"/jax/_src/compiler\.py",
    r"/(numba|tensorrt)/",
)
uses_the_network = _beneath_the_user(r"/(socket|ssl)\.py:", r"/(http|urllib3?|httpcore|asyncio)/")
runs_an_event_loop = _beneath_the_user(r"/asyncio/")
is_a_loader_worker = _anywhere(r"/_utils/worker\.py:_worker_loop")
fetches_a_batch = _anywhere(r"/_utils/fetch\.py:fetch")
waits_for_a_loader = _beneath_the_user(r"/torch/utils/data/dataloader\.py")
waits_for_processes = _beneath_the_user(
    r"/torch/utils/data/dataloader\.py",
    r"/subprocess\.py",
    r"/(multiprocess(ing)?|concurrent/futures|joblib)/",
)
waits_for_threads = _beneath_the_user(
    r"/threading\.py:(join|_shutdown)$",
    r"/queue\.py:(get|join)$",
    r"/(concurrent/futures|asyncio)/",
    r"/multiprocessing/pool\.py",
)
_meets_peers = _beneath_the_user(
    r"/torch/distributed/.*:(init_process_group|new_group|next_rendezvous|_rendezvous)$",
    r"/torch/distributed/elastic/rendezvous/",
    r"/jax/_src/distributed\.py:initialize",
)
_COLLECTIVE = re.compile(
    r"/torch/distributed/(?!checkpoint/filesystem)|/torch/nn/parallel/distributed\.py"
    r"|/integrations/pytorch/distributed\.py|/jax/experimental/multihost_utils\.py"
)


def peer_wait(stack: Stack) -> PeerWait:
    if _meets_peers(stack):
        return PeerWait.RENDEZVOUS
    is_in_collective = stack.frames and _COLLECTIVE.search(stack.frames[-1].file)
    return PeerWait.COLLECTIVE if is_in_collective else PeerWait.NONE
