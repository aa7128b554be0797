"""The fork server: `python -m rayprh.engine.fork_server.server LISTENER_FD MODULE...`.

It exits, and kills its workers, when its standard input closes.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import sys
from typing import NamedTuple

_EXIT_POLL_SECONDS = 0.2


class _Request(NamedTuple):
    arguments: list[str]
    variables: dict[str, str]
    stream_descriptors: list[int]


def _import_modules(names: list[str]) -> None:
    gc.disable()
    for name in names:
        with contextlib.suppress(Exception):  # A worker that needs the module reports the error itself.
            importlib.import_module(name)
    gc.freeze()  # A collection in a worker would copy every page that holds one of these objects.
    gc.enable()


def _read_request(connection: socket.socket) -> _Request | None:
    """Return the launcher's request, or None if the launcher has exited."""
    descriptors: list[int] = []
    try:
        descriptors = socket.recv_fds(connection, 1, 3)[1]
        with connection.makefile("rb") as stream:
            request = _Request(**json.loads(stream.readline()), stream_descriptors=descriptors)
        connection.sendall(b"\n")
    except (OSError, ValueError):
        for descriptor in descriptors:
            os.close(descriptor)
        return None
    return request


def _serve_requests(listener: socket.socket) -> _Request | None:
    """Fork once per launcher. Returns its request in each child, and None in the server when it ends."""
    worker_pids: dict[socket.socket, int] = {}
    while True:
        poller = select.poll()
        for stream in (sys.stdin, listener, *worker_pids):
            poller.register(stream, select.POLLIN)
        ready = {descriptor for descriptor, _ in poller.poll(_EXIT_POLL_SECONDS * 1000)}
        for connection, pid in list(worker_pids.items()):
            has_exited = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if has_exited or ready & {sys.stdin.fileno(), connection.fileno()}:
                os.kill(pid, signal.SIGKILL)  # The process ID is not reused before `waitpid`.
                os.waitpid(worker_pids.pop(connection), 0)
                connection.close()
        if sys.stdin.fileno() in ready:
            return None
        if listener.fileno() in ready:
            connection = listener.accept()[0]
            if (request := _read_request(connection)) is None:
                connection.close()
            elif pid := os.fork():
                worker_pids[connection] = pid
                for descriptor in request.stream_descriptors:
                    os.close(descriptor)
            else:
                for inherited_socket in (listener, connection, *worker_pids):
                    inherited_socket.close()
                return request


def _run_worker(request: _Request) -> None:
    os.setpgid(0, 0)  # The raylet may kill a worker's whole process group.
    for target, descriptor in enumerate(request.stream_descriptors):
        os.dup2(descriptor, target)
        os.close(descriptor)
    os.environ.update(request.variables)
    if numpy := sys.modules.get("numpy"):
        numpy.random.seed()  # As in a new process.
    sys.argv = request.arguments
    runpy.run_path(request.arguments[0], run_name="__main__")


def main() -> None:
    """Import the modules in `sys.argv`, then serve launchers."""
    listener = socket.socket(fileno=int(sys.argv[1]))
    _import_modules(sys.argv[2:])
    if request := _serve_requests(listener):
        _run_worker(request)


if __name__ == "__main__":
    main()
