"""CUDA graphs: a function's kernels are captured once per input shape, then replayed without Python."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor


class _CapturedGraph(NamedTuple):
    graph: torch.cuda.CUDAGraph
    static_inputs: list[Tensor]
    static_output: Any


class CudaGraphCache:
    """The CUDA graphs of one function of tensors, by input shapes.

    The function is passed at each call. Storing a bound method would form a reference cycle with its owner,
    and the garbage collector could then free a graph during another graph's capture.
    """

    def __init__(self) -> None:
        self._graphs: dict[tuple[torch.Size, ...], _CapturedGraph] = {}
        self._pool_and_stream: tuple[Any, torch.cuda.Stream] | None = None  # Shared by all graphs.

    def _capture_graph(self, function: Callable[..., Any], static_inputs: list[Tensor]) -> _CapturedGraph:
        self._pool_and_stream = self._pool_and_stream or (torch.cuda.graph_pool_handle(), torch.cuda.Stream())
        graph, (pool, stream) = torch.cuda.CUDAGraph(), self._pool_and_stream
        stream.wait_stream(torch.cuda.current_stream())
        # This warm-up compiles kernels and allocates workspaces. It must not advance the random generator.
        with torch.random.fork_rng([static_inputs[0].device]), torch.cuda.stream(stream):
            function(*static_inputs)
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            static_output = function(*static_inputs)
        return _CapturedGraph(graph, static_inputs, static_output)

    def replay[R](self, function: Callable[..., R], *inputs: Tensor) -> R:
        """Return `function(*inputs)`: by replaying its graph on a GPU, and by calling it on a CPU.

        On a GPU, the next call overwrites the returned tensors.
        """
        if not inputs[0].is_cuda:
            return function(*inputs)
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._graphs:
            self._graphs[shapes] = self._capture_graph(function, [tensor.clone() for tensor in inputs])
        graph, static_inputs, static_output = self._graphs[shapes]
        for static_input, tensor in zip(static_inputs, inputs, strict=True):
            static_input.copy_(tensor)
        graph.replay()
        return static_output
