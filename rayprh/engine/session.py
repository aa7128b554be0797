"""Start an embedded Ray, which listens on loopback only and exits after the run, or join a cluster."""

import contextlib
import functools
import logging
import os
import secrets
import shutil
import signal
import site
import sys
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn

import psutil

from rayprh.config import Resources
from rayprh.engine.fork_server import launcher
from rayprh.engine.fork_server.control import is_fork_safe, run_fork_server
from rayprh.engine.ray_internals import (
    omit_monitor_processes,
    replace_worker_setup_script,
    silence_worker_errors,
)
from rayprh.engine.shared_storage import SENTINEL_VARIABLE, create_temporary_sentinel
from rayprh.errors import RayprhError
from rayprh.store.filesystem import FileSystem

PACKAGE = Path(__file__).resolve().parent.parent

# Ray reads most of these variables at import.
_COMMON_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ENABLE_AUTO_CONNECT": "0",  # A runner thread that outlives the session must not start another Ray.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",  # Also the minimum interval between two reports.
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # One process per Train run, for a warning that is unused.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # Reports within an epoch have no validation loss.
    "RAY_AIR_NEW_OUTPUT": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_LOOPBACK_INTERFACE = "lo0" if psutil.MACOS else "lo"
_EMBEDDED_VARIABLES = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Binds to loopback, and skips node address discovery.
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",
    "RAY_enable_worker_prestart": "0",  # Prestarted workers lack the job's runtime environment.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_register_timeout_seconds": "300",  # The first worker waits for the fork server's imports.
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",  # An epoch of a small model takes milliseconds.
    # By default glibc returns freed tensors to the kernel, so every batch page-faults on its memory again.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
    "GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
    "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE,
}
_OBJECT_STORE_BYTES = 256 << 20  # Results go to rayprh's store, so Ray's contains few objects.
_JOB_VARIABLE = "RAY_JOB_CONFIG_JSON_ENV_VAR"


@contextlib.contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set the environment `variables` for the duration of the block."""
    previous_values = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextlib.contextmanager
def apply_ray_defaults() -> Iterator[None]:
    """Disable Ray's telemetry, logging and warnings in this process. Enter it before importing Ray."""
    logging.disable(logging.CRITICAL)
    try:
        with override_environment(_COMMON_VARIABLES), warnings.catch_warnings():
            warnings.showwarning = lambda *_, **__: None  # Ray prepends its own filters at import.
            yield
    finally:
        logging.disable(logging.NOTSET)


def kill_processes(processes: set[psutil.Process]) -> None:
    """Send SIGKILL to `processes`, and wait up to 5 seconds for them to exit."""
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()
    psutil.wait_procs(processes, timeout=5)


def _exit_immediately(processes: set[psutil.Process], ray_directory: Path, exit_code: int) -> NoReturn:
    """Kill Ray's `processes`, delete `ray_directory`, and exit this process.

    Runner threads are still calling Ray, and Ray terminates a driver that finds it shut down. The
    processes are therefore suspended during the cleanup, and killed last.
    """
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.suspend()
    shutil.rmtree(ray_directory, ignore_errors=True)
    with contextlib.suppress(OSError):
        print("Stopped. Finished work is kept, and the same command resumes.", flush=True)
    for process in sorted(processes, key=lambda process: process.create_time(), reverse=True):  # Raylet last.
        with contextlib.suppress(psutil.Error):
            process.kill()
    os._exit(exit_code)


def copy_crash_logs(ray_directory: Path, log_directory: Path) -> None:
    """Copy the stderr of each crashed worker to `log_directory`. File names are unique to a worker."""
    for path in ray_directory.glob("session_latest/logs/worker-*.err"):
        with contextlib.suppress(OSError):
            if b"Fatal" in path.read_bytes():
                log_directory.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, log_directory)


@functools.cache
def _get_auth_token() -> str:
    """Return one token for all sessions of this process, because Ray caches the first that it reads."""
    return secrets.token_hex(32)


def _init_embedded_ray(cpu_count: int | None, ray_directory: Path, socket_path: Path | None) -> None:
    """Call `ray.init`. With `socket_path`, workers are forked by the server that listens there."""
    import ray

    silence_worker_errors()
    # Ray probes cloud metadata addresses unless this file is in HOME. Workers get the user's HOME.
    (ray_directory / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {"HOME": str(ray_directory), "PYTHONUSERBASE": site.getuserbase()}
    runtime_env = {"env_vars": {"HOME": str(Path.home())}}
    with contextlib.ExitStack() as stack:
        if socket_path:
            setup_script = stack.enter_context(replace_worker_setup_script(launcher.__file__))
            variables |= {
                launcher.SOCKET_VARIABLE: str(socket_path),
                launcher.FALLBACK_VARIABLE: setup_script,
            }
        with override_environment(variables), omit_monitor_processes():
            ray.init(
                address="local",
                num_cpus=cpu_count,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                log_to_driver=False,
                runtime_env=runtime_env,
                _temp_dir=str(ray_directory),
            )


@contextlib.contextmanager
def _start_embedded_ray(
    resources: Resources, worker_modules: Sequence[str], log_directory: Path
) -> Iterator[None]:
    # The maximum length of a Unix socket path is about 100 characters, so TMPDIR may be too long.
    ray_directory = Path(tempfile.mkdtemp(prefix="rayprh-", dir="/tmp"))
    socket_path = ray_directory / "fork_server" if is_fork_safe(resources.gpus) else None
    existing_children = set(psutil.Process().children(recursive=True))

    def list_ray_processes() -> set[psutil.Process]:
        return set(psutil.Process().children(recursive=True)) - existing_children

    with (
        override_environment(_EMBEDDED_VARIABLES | {"RAY_AUTH_TOKEN": _get_auth_token()}),
        run_fork_server(socket_path, worker_modules) if socket_path else contextlib.nullcontext(),
    ):
        try:
            _init_embedded_ray(resources.cpus, ray_directory, socket_path)
            yield
        except KeyboardInterrupt:
            _exit_immediately(list_ray_processes(), ray_directory, 128 + signal.SIGINT)
        except SystemExit as request:  # Ray converts SIGTERM to SystemExit(SIGTERM).
            exit_code = 128 + signal.SIGTERM if request.code == signal.SIGTERM else 1
            _exit_immediately(list_ray_processes(), ray_directory, exit_code)
        finally:
            processes = list_ray_processes()
            try:
                if ray := sys.modules.get("ray"):
                    ray.shutdown()
            finally:
                kill_processes(processes)
                copy_crash_logs(ray_directory, log_directory)
                shutil.rmtree(ray_directory, ignore_errors=True)


@contextlib.contextmanager
def _join_cluster(address: str, filesystem: FileSystem) -> Iterator[None]:
    import ray

    with create_temporary_sentinel(filesystem) as sentinel:
        runtime_env: dict[str, object] = {"env_vars": _COMMON_VARIABLES | {SENTINEL_VARIABLE: sentinel}}
        # A submitted job already has the package in its working directory.
        if Path.cwd() != PACKAGE.parent or _JOB_VARIABLE not in os.environ:
            runtime_env["py_modules"] = [str(PACKAGE)]
        try:
            ray.init(address=address, log_to_driver=False, runtime_env=runtime_env)
        except (ConnectionError, ray.exceptions.AuthenticationError) as error:
            raise RayprhError(f"cannot join the Ray cluster at {address}: {error}") from None
        try:
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def open_ray_session(
    address: str | None,
    resources: Resources,
    filesystem: FileSystem,
    log_directory: Path,
    worker_modules: Sequence[str] = (),
) -> Iterator[None]:
    """Connect this process to Ray for the duration of the block.

    Args:
        address: The cluster to join. None starts an embedded Ray, whose processes exit after the block;
            SIGINT, SIGTERM or `SystemExit` inside the block then terminates this process immediately.
        resources: Specifies the core count of an embedded Ray, and whether it may use GPUs.
        filesystem: The store that a cluster's workers must share with this process.
        log_directory: The destination of the logs of an embedded Ray's crashed workers.
        worker_modules: The modules that the fork server of an embedded Ray without GPUs preloads.

    Raises:
        RayprhError: The cluster is unreachable or rejects the authentication token.
    """
    session = (
        _join_cluster(address, filesystem)
        if address
        else _start_embedded_ray(resources, worker_modules, log_directory)
    )
    with apply_ray_defaults(), session:
        yield
