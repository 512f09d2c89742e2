"""Interleaved timing of workloads, each in a separate process.

A worker imports its module once. On a CPU it then forks for each row, which gets a clean heap and separate
allocator settings. A CUDA context does not survive a fork, so on a GPU the worker runs the rows itself.
"""

import contextlib
import ctypes
import gc
import importlib
import multiprocessing
import os
import re
import time
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import median
from typing import Any

import torch

from geco.command import keep_freed_memory


@dataclass
class Workload:
    """What a worker builds and times."""

    run: Callable[[], object]
    warm_up: Callable[[], object] | None = None  # by default, `run`
    get_metadata: Callable[[], dict[str, Any]] = dict  # called after the rounds
    close: Callable[[], object] = lambda: None


class WorkloadSpec:
    """A workload by name, so that only its worker imports it: `benchmarks.MODULE.BUILDER(*arguments)`."""

    def __init__(self, module: str, builder: str, *arguments: object, tuned_allocator: bool = True) -> None:
        self.module, self.builder, self.arguments = f"benchmarks.{module}", builder, arguments
        self.tuned_allocator = tuned_allocator


@dataclass
class Measurement:
    seconds: list[float] = field(default_factory=list)  # of one call, in each round
    peak_bytes: int = 0  # since building ended: resident on a CPU, reserved on a GPU
    metadata: dict[str, Any] = field(default_factory=dict)

    @property
    def median(self) -> float:
        return median(self.seconds)


class WorkerError(Exception):
    pass


class WorkerPool:
    def __init__(self, device: str) -> None:
        self.device = device
        self._running: dict[tuple[str, int], tuple[Any, Connection]] = {}

    def measure(
        self, specs: Sequence[WorkloadSpec], rounds: int, calls: int = 1, warm_ups: int = 1
    ) -> list[Measurement]:
        """Build and warm up `specs`, then time them alternately for `rounds` rounds of `calls` calls."""
        modules = [spec.module for spec in specs]
        pipes = [self._get_pipe(name, modules[:index].count(name)) for index, name in enumerate(modules)]
        results = [Measurement() for _ in specs]
        try:
            for pipe, spec in zip(pipes, specs, strict=True):
                pipe.send(spec)
            for pipe in pipes:
                _receive_response(pipe)
            for pipe in pipes:
                _send_request(pipe, "warm_up", warm_ups)
            for _ in range(rounds):
                for pipe, result in zip(pipes, results, strict=True):
                    result.seconds.append(_send_request(pipe, "run", calls))
            for pipe, result in zip(pipes, results, strict=True):
                result.metadata, result.peak_bytes = _send_request(pipe, "finish")
        except WorkerError, OSError:
            self.close()  # a failure can leave a GPU's context unusable
            raise
        return results

    def close(self) -> None:
        for _, pipe in self._running.values():
            pipe.close()
        for process, _ in self._running.values():
            process.join(10)
            process.kill()
        self._running.clear()

    def _get_pipe(self, module: str, replica: int) -> Connection:
        if (module, replica) not in self._running:
            context = multiprocessing.get_context("spawn")
            parent_pipe, child_pipe = context.Pipe()
            process = context.Process(target=_serve_requests, args=(child_pipe, module, self.device))
            process.start()
            child_pipe.close()
            self._running[module, replica] = process, parent_pipe
        return self._running[module, replica][1]


def measure_call_seconds(function: Callable[[], object], calls: int = 1) -> float:
    _synchronize_gpu()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    _synchronize_gpu()
    return (time.perf_counter() - start) / max(calls, 1)


def read_memory_status(name: str) -> int:
    """Return a size in bytes from /proc/self/status: `VmRSS` (resident) or `VmHWM` (peak resident)."""
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _synchronize_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def _send_request(pipe: Connection, request: str, calls: int = 0) -> Any:
    pipe.send((request, calls))
    return _receive_response(pipe)


def _receive_response(pipe: Connection) -> Any:
    try:
        response = pipe.recv()
    except EOFError:
        raise WorkerError("The process died, perhaps for lack of memory.") from None
    if isinstance(response, WorkerError):
        raise response
    return response


def _serve_requests(pipe: Connection, module: str, device: str) -> None:
    os.dup2(2, 1)  # standard output is for the tables
    importlib.import_module(module)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            spec = pipe.recv()
            if device == "cuda":
                _serve_row(pipe, spec, device)
                _reset_memory(device)
            elif (child := os.fork()) == 0:
                try:
                    _serve_row(pipe, spec, device)
                finally:
                    os._exit(0)
            elif os.waitpid(child, 0)[1]:
                return


def _serve_row(pipe: Connection, spec: WorkloadSpec, device: str) -> None:
    try:
        if spec.tuned_allocator:
            keep_freed_memory()
        torch.manual_seed(0)
        workload = getattr(importlib.import_module(spec.module), spec.builder)(*spec.arguments)
        _reset_memory(device)
        pipe.send(None)
        functions = {"run": workload.run, "warm_up": workload.warm_up or workload.run}
        while (request := pipe.recv())[0] in functions:
            pipe.send(measure_call_seconds(functions[request[0]], request[1]))
        peak = torch.cuda.max_memory_reserved() if device == "cuda" else read_memory_status("VmHWM")
        pipe.send((workload.get_metadata(), peak))
        workload.close()
    except Exception:
        pipe.send(WorkerError(traceback.format_exc()))


def _reset_memory(device: str) -> None:
    """Release unused memory and reset the peak counter."""
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    else:
        ctypes.CDLL(None).malloc_trim(0)
        Path("/proc/self/clear_refs").write_text("5")
