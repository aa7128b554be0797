"""The script that Ray runs for each worker. It imports only the standard library, so it starts quickly."""

import json
import os
import select
import socket
import sys

SOCKET_VARIABLE = "RAYPRH_FORK_SERVER"
FALLBACK_VARIABLE = "RAYPRH_WORKER_SETUP_SCRIPT"
_CONTEXT_FLAG = "--serialized-runtime-env-context="
_PARENT_POLL_SECONDS = 1.0


def request_worker(arguments: list[str]) -> socket.socket | None:
    """Ask the server to fork a worker with the setup script's `arguments`.

    Returns:
        A connection that closes when the worker exits; closing it kills the worker. None if the server
        is unavailable, or if the worker's runtime environment is more than environment variables.
    """
    contexts = [
        json.loads(text.removeprefix(_CONTEXT_FLAG)) for text in arguments if text.startswith(_CONTEXT_FLAG)
    ]
    context = contexts[0] if contexts else {}
    if (
        context.get("command_prefix")
        or context.get("container")
        or "PYTHONPATH" in context.get("env_vars", {})
    ):
        return None
    request = {
        "arguments": [text for text in arguments if not text.startswith((_CONTEXT_FLAG, "--language="))],
        "variables": dict(os.environ) | context.get("env_vars", {}),
    }
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(os.environ[SOCKET_VARIABLE])
        socket.send_fds(connection, [b"\n"], [0, 1, 2])
        connection.sendall(json.dumps(request).encode() + b"\n")
        if connection.recv(1):  # The worker's acknowledgment.
            return connection
    except OSError:
        pass
    connection.close()
    return None


def main() -> None:
    """Wait until the forked worker or the raylet exits, or else run Ray's own setup script."""
    raylet_pid = os.getppid()
    if (connection := request_worker(sys.argv[1:])) is None:
        os.execv(sys.executable, [sys.executable, os.environ[FALLBACK_VARIABLE], *sys.argv[1:]])
    while os.getppid() == raylet_pid and not select.select([connection], [], [], _PARENT_POLL_SECONDS)[0]:
        pass


if __name__ == "__main__":
    main()
