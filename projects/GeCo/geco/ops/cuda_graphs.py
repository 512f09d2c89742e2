"""CUDA graph capture, which removes the Python overhead of launching thousands of small kernels."""

from collections.abc import Callable, Hashable, Iterable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
from torch import Tensor

type HostFunction = Callable[..., Tensor]
type HostCallback = Callable[[HostFunction, tuple[Tensor, ...]], Tensor]

_host_callback: ContextVar[HostCallback | None] = ContextVar("host_callback", default=None)


def on_host(function: HostFunction, *inputs: Tensor) -> Tensor:
    """Call `function` on CPU copies of `inputs`, and move its result back. A capture is split around it."""
    if callback := _host_callback.get():
        return callback(function, inputs)
    return _call_on_host(function, inputs).to(inputs[0].device)


def _call_on_host(function: HostFunction, inputs: tuple[Tensor, ...]) -> Tensor:
    return function(*(tensor.cpu() for tensor in inputs))


class CapturedGraph[Output]:
    """`function` as CUDA graphs. Each call replays its kernels on the same tensors, overwriting the output.

    The constructor runs `function` twice. It must read no value back from the device except through
    `on_host`. Graphs with the same memory `pool` overwrite each other: use an output before the next replay.
    """

    def __init__(
        self, function: Callable[[], Output], pool: Any, generators: Iterable[torch.Generator] = ()
    ) -> None:
        self._pool, self._generators = pool, list(generators)
        self._steps: list[Callable[[], object]] = []
        self._host_outputs: list[Tensor] = []  # a static tensor for each `on_host` call
        self._stream, self._capture = _get_capture_stream(torch.cuda.current_device()), ExitStack()
        # The warm-up compiles kernels and allocates library workspaces, which are per stream.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream), _host_callback.set(self._warm_up_host_call):
            function()
        torch.cuda.current_stream().wait_stream(self._stream)
        with self._capture, _host_callback.set(self._capture_host_call):
            self._begin_graph()
            self.output = function()

    def __call__(self) -> Output:
        for step in self._steps:
            step()
        return self.output

    def _begin_graph(self) -> None:
        graph = torch.cuda.CUDAGraph()
        for generator in self._generators:
            graph.register_generator_state(generator)
        # Other threads, such as NCCL's watchdog, may use the GPU during the capture.
        capture = torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local")
        self._capture.enter_context(capture)
        self._steps.append(graph.replay)

    def _warm_up_host_call(self, function: HostFunction, inputs: tuple[Tensor, ...]) -> Tensor:
        self._host_outputs.append(_call_on_host(function, inputs).to(inputs[0].device))
        return self._host_outputs[-1]

    def _capture_host_call(self, function: HostFunction, inputs: tuple[Tensor, ...]) -> Tensor:
        output = self._host_outputs.pop(0)
        self._capture.close()
        self._steps.append(lambda: output.copy_(_call_on_host(function, inputs), non_blocking=True))
        self._begin_graph()
        return output


@cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    """Return one stream per GPU. PyTorch's default capture stream is on whichever GPU captured first."""
    return torch.cuda.Stream(device_index)


class GraphCache[Output]:
    """Calls `function(x, *arguments)`, and captures it when a shape of `x` recurs with equal `arguments`."""

    MAX_GRAPHS = 8

    def __init__(self, function: Callable[..., Output]) -> None:
        self.function = function
        self.pool = torch.cuda.graph_pool_handle()
        self.seen_keys: set[Hashable] = set()
        self.graphs: dict[Hashable, tuple[Tensor, CapturedGraph[Output]]] = {}

    def __call__(self, x: Tensor, *arguments: Hashable) -> Output:
        key = x.shape, arguments
        if key in self.seen_keys and key not in self.graphs and len(self.graphs) < self.MAX_GRAPHS:
            static_x = x.clone()
            self.graphs[key] = static_x, CapturedGraph(lambda: self.function(static_x, *arguments), self.pool)
        self.seen_keys.add(key)
        if key not in self.graphs:
            return self.function(x, *arguments)
        static_x, graph = self.graphs[key]
        static_x.copy_(x)
        return graph()


def is_graphable(module: object) -> bool:
    """Return whether the exact class of `module` sets `graphable`. A subclass may add uncapturable code."""
    return bool(vars(type(module)).get("graphable"))
