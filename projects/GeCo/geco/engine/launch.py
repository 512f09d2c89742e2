"""Starting one process per device: NCCL on GPUs, gloo on CPUs.

Detectron2 0.6's launcher requires CUDA and does not support `torchrun`.
"""

import os
import socket
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from geco.command import run_command
from geco.engine.signals import handle_stop_signals
from geco.errors import GeCoError, Interrupted
from geco.utils.devices import get_default_device, resolve_device
from geco.utils.registry import IMPORTED_MODULES, import_modules

type Job[Result] = Callable[[str], Result]  # takes the device name

_PROCESS_GROUP_TIMEOUT = timedelta(hours=1)  # a rank may still be validating data or downloading the backbone
_GRACE_PERIOD_SECONDS = 30  # for the other ranks to save, after one has failed


class ProcessLayout(NamedTuple):
    processes: int = 1  # per machine
    machines: int = 1
    machine_rank: int = 0
    url: str = "auto"


def launch[Result](
    job: Job[Result], device_name: str | None, layout: ProcessLayout | int = 1
) -> Result | None:
    """Run `job` in this process, alone or as one rank, or else in spawned processes and return None."""
    layout = layout if isinstance(layout, ProcessLayout) else ProcessLayout(layout)
    device = resolve_device(get_default_device() if device_name is None else device_name)
    _check_layout(device, *layout)
    processes, machines, machine_rank, url = layout
    if "LOCAL_RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        if processes * machines > 1:
            raise GeCoError("Under torchrun, omit --num-gpus and --num-machines: it starts the processes.")
        if dist.is_initialized():  # by the calling program
            return job(device.type)
        return _run_rank(job, device.type, int(os.environ["LOCAL_RANK"]), "env://")
    if processes > 1:
        _spawn_ranks(job, device.type, layout._replace(url=_find_free_url()) if url == "auto" else layout)
        return None
    if machines > 1:
        return _run_rank(job, device.type, device.index or 0, url, machine_rank, machines)
    with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        return job(str(device))


def _check_layout(device: torch.device, processes: int, machines: int, machine_rank: int, url: str) -> None:
    if processes < 1 or not 0 <= machine_rank < machines:
        raise GeCoError(
            f"--num-gpus is {processes}, --num-machines {machines} and --machine-rank {machine_rank}. "
            "The first two must be at least 1, and machines are numbered from 0."
        )
    if url == "auto" and machines > 1:
        raise GeCoError("--num-machines above 1 requires --dist-url tcp://FIRST_MACHINE:PORT.")
    if device.type == "cuda" and processes > 1 and (device.index or processes > torch.cuda.device_count()):
        raise GeCoError(
            f"--num-gpus {processes} requires cuda:0 to cuda:{processes - 1}, but the device is {device} and "
            f"PyTorch detects {torch.cuda.device_count()} GPUs. Choose GPUs with CUDA_VISIBLE_DEVICES."
        )


def _spawn_ranks(job: Job[Any], device_type: str, layout: ProcessLayout) -> None:
    failures = mp.get_context("spawn").SimpleQueue()
    children = mp.start_processes(
        _run_child, (job, device_type, layout, IMPORTED_MODULES, failures), layout.processes, join=False
    )

    def forward_signal(number: int) -> None:
        for child in children.processes:
            if child.is_alive():
                os.kill(child.pid, number)

    try:
        with handle_stop_signals(forward_signal):
            while not children.join(grace_period=_GRACE_PERIOD_SECONDS):
                pass
    except mp.ProcessExitedException as error:
        if error.exit_code < 0:
            message = f"Process {error.error_index} was terminated by {error.signal_name}."
            raise Interrupted(message, -error.exit_code) from None
        message, status = ("A process failed.", error.exit_code) if failures.empty() else failures.get()
        raise (Interrupted(message, status - 128) if status > 128 else GeCoError(message)) from None


def _run_child(
    local_rank: int, job: Job[Any], device_type: str, layout: ProcessLayout, modules: list[str], failures: Any
) -> None:
    processes, machines, machine_rank, url = layout
    os.environ["LOCAL_WORLD_SIZE"] = str(processes)
    torch.set_num_threads(max(1, torch.get_num_threads() // processes))

    def run_job() -> None:
        try:
            import_modules(modules)
            rank, world_size = machine_rank * processes + local_rank, machines * processes
            _run_rank(job, device_type, local_rank, url, rank, world_size)
        except GeCoError as error:  # the parent raises it once
            failures.put((str(error)[:4000], error.exit_status))  # must fit the pipe's buffer
            raise SystemExit(error.exit_status) from None

    run_command(run_job)


def _run_rank[Result](
    job: Job[Result], device_type: str, local_rank: int, url: str, rank: int = -1, world_size: int = -1
) -> Result:
    is_cuda = device_type == "cuda"
    if is_cuda:
        torch.cuda.set_device(resolve_device(f"cuda:{local_rank}"))
    try:
        dist.init_process_group("nccl" if is_cuda else "gloo", url, _PROCESS_GROUP_TIMEOUT, world_size, rank)
    except (RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise GeCoError(
            f"init_process_group failed (init_method={url}, rank={rank}, world_size={world_size}): {cause}. "
            "Pass the same --dist-url tcp://FIRST_MACHINE:PORT on all machines, with a free port."
        ) from error
    warnings.filterwarnings("ignore", "TypedStorage is deprecated")  # Detectron2 0.6's `all_gather` uses it
    try:
        result = job(device_type)
    except Interrupted:  # all ranks stop together
        _close_process_group()
        raise
    _close_process_group()
    return result


def _close_process_group() -> None:
    dist.barrier()
    dist.destroy_process_group()


def _find_free_url() -> str:
    with socket.socket() as sock:
        sock.bind(("127.0.0.1", 0))
        return f"tcp://127.0.0.1:{sock.getsockname()[1]}"
