"""Timing, the machine's matmul throughput, peak memory, and running a study without Ray."""

import functools
import importlib
import resource
import statistics
import sys
import time
from collections.abc import Callable, Container, Mapping
from pathlib import Path
from typing import Any

import torch

from rayprh.kernels import get_default_device, linear
from rayprh.stages.context import StageContext
from rayprh.stages.job import Job
from rayprh.study import Study
from tests.reference import serial_execution

Row = dict[str, Any]
DEVICE = get_default_device()
ON_GPU = DEVICE.type == "cuda"


def time_call(function: Callable[..., Any], *arguments: Any, wall: bool = False) -> tuple[Any, float]:
    """Return `function(*arguments)` and the seconds until the device has finished.

    On one CPU thread (OMP_NUM_THREADS=1) and without `wall`, this is CPU time, which other load affects less.
    """
    clock = time.perf_counter if wall or ON_GPU or torch.get_num_threads() > 1 else time.process_time
    start_time = clock()
    result = function(*arguments)
    if ON_GPU:
        torch.cuda.synchronize()
    return result, clock() - start_time


def time_interleaved(functions: Mapping[str, Callable[[], Any]], rounds: int = 3) -> dict[str, float]:
    """Return the median seconds of each function. They alternate, so a change in load affects all equally."""
    durations = [[time_call(function)[1] for function in functions.values()] for _ in range(rounds)]
    return dict(zip(functions, map(statistics.median, zip(*durations, strict=True)), strict=True))


def create_matmul_workloads() -> tuple[float, dict[str, Callable[[], Any]]]:
    """Return the FLOPs of a series of large matmuls, and functions that run it with torch and with rayprh."""
    size, dtype, count = (8192, torch.bfloat16, 200) if ON_GPU else (2048, torch.float32, 12)
    x = torch.randn(size, size, device=DEVICE, dtype=dtype)

    def repeat_matmul(matmul: Callable[..., Any]) -> None:
        for _ in range(count):
            matmul(x, x)

    matmuls = {"torch matmul": torch.nn.functional.linear, "rayprh matmul": linear}
    return 2.0 * size**3 * count, {name: functools.partial(repeat_matmul, f) for name, f in matmuls.items()}


def require_valid(condition: Any, error_message: str) -> None:
    """Raise `RuntimeError` with `error_message` unless `condition` is true."""
    if not condition:
        raise RuntimeError(f"the benchmark is invalid: {error_message}")


def get_peak_memory_gib() -> float:
    """Return the peak resident memory of this process in GiB."""
    if sys.platform == "linux":  # There, getrusage reports the parent's peak if that was higher.
        return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**30


def run_pending_jobs(
    study: Study, stages: Container[str] | None = None, use_gpu: bool | None = None
) -> dict[Job, float]:
    """Run the pending jobs of `stages` (default: all) serially in this process, and return their seconds."""
    context = StageContext(study.store, use_gpu)
    return serial_execution.run_pending_jobs(study, lambda *job: time_call(context.run, *job)[1], stages)


def run_case(name: str) -> dict[str, Any]:
    """Run the module `benchmarks.NAME`, print its rows, and return them with the device and peak memory."""
    device = torch.cuda.get_device_name() if ON_GPU else f"{torch.get_num_threads()} CPU threads"
    print(f"{name} ({device}, torch {torch.__version__})", flush=True)
    rows = []
    for row in importlib.import_module(f"benchmarks.{name}").run():
        formatted_values = (
            f"{key.replace('_', ' ')} {value:.4g}" for key, value in row.items() if isinstance(value, float)
        )
        print(f"  {row['case']}: {', '.join(formatted_values)}", flush=True)
        rows.append(row)
    return {
        "device": device,
        "torch": torch.__version__,
        "peak_gib": get_peak_memory_gib(),
        "peak_gpu_gib": torch.cuda.max_memory_allocated() / 2**30 if ON_GPU else None,
        "rows": rows,
    }
