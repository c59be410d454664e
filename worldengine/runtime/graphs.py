"""CUDA graphs. A graph binds addresses, so inputs are copied in and the output is copied out."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

Capture = Callable[[Callable[[], Tensor]], tuple[Callable[[], None], Tensor]]
"""Records a function. Gives its replay, and the tensor that each replay fills."""


class Graph:
    def __init__(self, function: Callable[..., Tensor], inputs: Sequence[Tensor], capture: Capture):
        self._inputs = [tensor.clone() for tensor in inputs]
        self._replay, self._output = capture(lambda: function(*self._inputs))

    def __call__(self, *inputs: Tensor) -> Tensor:
        for held, tensor in zip(self._inputs, inputs, strict=True):
            assert held.shape == tensor.shape
            held.copy_(tensor)
        self._replay()
        return self._output.clone()


class CudaCapture:
    """Its graphs share their scratch memory: they run one at a time and keep nothing in it.

    They also end together, even those whose capture failed. When torch destroys a graph, it frees
    the cuBLAS workspace of that graph's stream, whose address the others have recorded.
    """

    def __init__(self, device: torch.device):
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def __call__(self, function: Callable[[], Tensor]) -> tuple[Callable[[], None], Tensor]:
        self._graphs.append(graph := torch.cuda.CUDAGraph())
        self._stream.wait_stream(torch.cuda.current_stream())
        # Entered here as well, because a failed capture does not leave its stream.
        with torch.cuda.stream(self._stream):
            function()  # compiling, tuning and planning must be over before the capture
            with _without_gc(), torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                output = function()
        torch.cuda.current_stream().wait_stream(self._stream)
        return graph.replay, output


@contextmanager
def _without_gc() -> Iterator[None]:
    """Collecting a dropped engine's graph, or a discarded Triton kernel, would void a capture."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()
