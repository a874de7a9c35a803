"""The null GPU refuses what a card would, or else the other tests would prove little."""

from contextlib import suppress

import pytest
import torch


def on_another_stream(x):
    with torch.cuda.stream(torch.cuda.Stream()):
        x.add_(1)


def forked(x, joins):
    own, other = torch.cuda.current_stream(), torch.cuda.Stream()
    other.wait_stream(own)
    with torch.cuda.stream(other):
        x.add_(1)
    if joins:
        own.wait_stream(other)


def capture(work, x):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream):
        x.mul_(2)
        work(x)
    return graph


@pytest.mark.parametrize("work", [lambda x: x.sum().item(), on_another_stream, lambda x: forked(x, joins=False)])
def test_it_refuses(work, counting):
    x = torch.ones(2, device="cuda")
    with counting() as counts, suppress(RuntimeError):
        capture(work, x)
    assert counts["violations"]


def test_a_capture_runs_nothing_and_a_replay_runs_both_streams():
    x = torch.ones(2, device="cuda")
    graph = capture(lambda x: forked(x, joins=True), x)
    assert x.tolist() == [1, 1]
    graph.replay()
    graph.replay()
    assert x.tolist() == [7, 7]
