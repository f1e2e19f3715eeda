"""Captures and replays two graphs. Without a GPU, stand-ins take the place of CUDA's calls."""

import json

import torch

for method in ("capture_begin", "capture_end", "replay"):
    setattr(torch.cuda.CUDAGraph, method, lambda self: None)

import watched  # noqa: E402

from trimtab.probe.cuda import graphs_in_capture  # noqa: E402


class Graph(torch.cuda.CUDAGraph):
    def __new__(cls):
        return object.__new__(cls)

    def __init__(self):
        self._tracker = None


def replayed(graph):
    steps, activity = len(watched.works()), watched.recorder.activity
    for _ in range(5):
        graph.replay()
    return [len(watched.works()) - steps, watched.recorder.activity - activity]


model = torch.nn.Linear(2, 2)
optimizer = torch.optim.SGD(model.parameters())
step, forward = Graph(), Graph()
forward.capture_begin()
forward.capture_end()
step.capture_begin()
model(torch.ones(2)).sum().backward()
optimizer.step()
during = len(graphs_in_capture)
step.capture_end()
captures = [during, len(graphs_in_capture)]


def replay_in_backward(gradient):
    forward.replay()


loss = model(torch.ones(2)).sum()
loss.register_hook(replay_in_backward)
loss.backward()
nested = watched.seconds("backward", "forward")
found = {"captures": captures, "step": replayed(step), "forward": replayed(forward)}
print(json.dumps(found | {"forward_in_backward": nested}))
