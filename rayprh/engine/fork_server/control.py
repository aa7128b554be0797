"""Start the fork server, and choose the modules that it imports."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from rayprh.config import EncoderSpec
from rayprh.stages.job import Job

_GPU_DEVICE_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # NVIDIA, AMD and WSL.
_BASE_MODULES = (
    "ray",
    "ray.data",
    "ray.train",
    "ray.tune",
    "rayprh.engine.runners.runner_set",
    "rayprh.envs",
)
_TORCH_MODULES = ("torch", "rayprh.models", "rayprh.metrics", "rayprh.planning")
_TRAINING_MODULES = ("torch._dynamo", "rayprh.training.trainer")  # Every torch optimizer imports dynamo.
_ENCODER_MODULES = {
    "hf": (
        "transformers.modeling_utils",
        "transformers.modeling_layers",
        "transformers.models.auto.modeling_auto",
    ),
    "timm": ("timm",),
    "open_clip": ("open_clip",),
}


def is_fork_safe(gpu_limit: int | None) -> bool:
    """Return whether workers can be forked, given `resources.gpus`.

    The system libraries of macOS do not support a fork without an exec. CUDA does not support a fork
    after it is initialized, which an import may do.
    """
    return sys.platform == "linux" and (
        gpu_limit == 0 or not any(Path(name).exists() for name in _GPU_DEVICE_FILES)
    )


def list_worker_modules(jobs: Collection[Job]) -> list[str]:
    """Return the slow imports of the workers of `jobs`."""
    modules = list(_BASE_MODULES)
    if any(job.cost.gpu_fraction for job in jobs):
        modules += _TORCH_MODULES
    if any(job.stage.runner in ("train", "tune") for job in jobs):
        modules += _TRAINING_MODULES
    encoders = (getattr(getattr(job.spec, "agent", job.spec), "encoder", None) for job in jobs)
    for family in sorted({encoder.family for encoder in encoders if isinstance(encoder, EncoderSpec)}):
        modules += _ENCODER_MODULES.get(family, ())
    return modules


@contextlib.contextmanager
def run_fork_server(socket_path: Path, modules: Sequence[str]) -> Iterator[None]:
    """Run a fork server for the duration of the block. Requests wait until it has imported `modules`.

    Args:
        socket_path: The Unix socket to listen on. Its directory must be private to this user.
        modules: The names of the modules to preload.
    """
    # Libraries size their thread pools at import, before Ray sets this variable for a worker.
    environment = {"OMP_NUM_THREADS": "1"} | dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(socket_path))
        listener.listen(socket.SOMAXCONN)
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", f"{__package__}.server", str(listener.fileno()), *modules],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[listener.fileno()],
            env=environment,
            process_group=0,  # Ctrl-C goes to the driver only.
        )
    with server:
        try:
            yield
        finally:
            server.kill()
