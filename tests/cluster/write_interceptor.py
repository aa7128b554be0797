"""Intercept each partition commit of the processes under test, so that a test acts at a known point."""

import contextlib
import json
import socketserver
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple


class Commit(NamedTuple):
    """A commit record that the process `pid` is about to rename to `path`."""

    path: Path
    pid: int
    raylet_pid: str | None
    node_type: str | None
    visible_gpus: str | None
    was_committed: bool

    @property
    def stage(self):
        return self.path.parents[1].name

    @property
    def partition(self):
        return self.path.stem


class WriteInterceptor:
    """Appends to `commits`. The worker waits for `on_commit`, and raises the errno that it returns."""

    def __init__(self):
        self.reset()
        self._directory = tempfile.TemporaryDirectory(dir="/tmp")  # A socket path must be short.
        self.variables = {"TEST_INTERCEPTOR": f"{self._directory.name}/socket"}
        self._server = socketserver.ThreadingUnixStreamServer(
            self.variables["TEST_INTERCEPTOR"], self._handle_request
        )
        self._server.daemon_threads = True
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def reset(self):
        self.commits, self.on_commit = [], lambda commit: None

    def _handle_request(self, connection, *_):
        with connection.makefile() as lines:
            path, *worker_fields = json.loads(lines.readline())
        self.commits.append(commit := Commit(Path(path), *worker_fields, Path(path).exists()))
        error_number = self.on_commit(commit) or 0
        with contextlib.suppress(OSError):  # `on_commit` may have killed the worker.
            connection.sendall(b"%d" % error_number)

    def block_stage(self, stage, allowed_count):
        """Block commits of `stage` after `allowed_count`. Returns them, and the event that resumes them."""
        allowed, blocked, resume, lock = [], [], threading.Event(), threading.Lock()

        def block_commit(commit):
            if commit.stage == stage:
                with lock:
                    (allowed if len(allowed) < allowed_count else blocked).append(commit)
                if commit in blocked:
                    resume.wait()

        self.on_commit = block_commit
        return blocked, resume

    def close(self):
        self._server.shutdown()
        self._server.server_close()
        self._directory.cleanup()
