"""A client for a cluster's Jobs API, through an SSH tunnel where the dashboard is on the head's loopback."""

import contextlib
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from rayprh.engine.cluster.address import JobsCluster
from rayprh.engine.session import apply_ray_defaults, kill_processes, override_environment
from rayprh.errors import RayprhError
from rayprh.store.filesystem import redact_uri

if TYPE_CHECKING:
    from ray.job_submission import JobSubmissionClient

_TUNNEL_TIMEOUT_SECONDS = 180


def _is_port_open(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def _open_tunnel(name: str, file: Path) -> Iterator[str]:
    """Forward a free local port to the dashboard of the cluster in `file`, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as reservation:
        port = reservation.getsockname()[1]
    command = [sys.executable, "-m", "ray.scripts.scripts", "dashboard", str(file), "--port", str(port)]
    # With stdin on a pipe, ssh does not put the terminal in raw mode, which would disable Ctrl-C.
    with (
        tempfile.TemporaryFile("w+") as log,
        psutil.Popen(command, stdin=subprocess.PIPE, stdout=log, stderr=log) as tunnel,
    ):
        try:
            deadline = time.monotonic() + _TUNNEL_TIMEOUT_SECONDS
            while not _is_port_open(port):
                if tunnel.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    messages = [line for line in log.read().splitlines() if line.strip() and line[0] != " "]
                    raise RayprhError(
                        f"cannot reach the head node of {name}: {' '.join(messages[-2:])}\n"
                        "If it was terminated, run `ray up` to restart it or `ray down` to clear its record. "
                        "If your address "
                        "has changed, see docs/cluster.md. `--address local` runs on this machine."
                    )
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}"
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                kill_processes({tunnel, *tunnel.children(recursive=True)})


@contextlib.contextmanager
def open_jobs_client(cluster: JobsCluster) -> Iterator["JobSubmissionClient"]:
    """Yield a Jobs API client for `cluster`. Raises `RayprhError` if it cannot connect or authenticate."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(apply_ray_defaults())
        url = (
            stack.enter_context(_open_tunnel(cluster.name, cluster.file))
            if cluster.file
            else str(cluster.url)
        )
        # This variable overrides both the client's argument and RAY_ADDRESS.
        stack.enter_context(override_environment({"RAY_API_SERVER_ADDRESS": url}))
        from ray.exceptions import AuthenticationError
        from ray.job_submission import JobSubmissionClient

        try:
            client = JobSubmissionClient(url)
        except (OSError, RuntimeError, AuthenticationError) as error:
            cause = str(error).replace(url, redact_uri(url))
            raise RayprhError(f"cannot use the Jobs API of {cluster.name}: {cause}") from None
        yield client
