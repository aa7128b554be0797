"""Files in a run's `logs/` directory. It may contain user files, so no file is overwritten."""

import contextlib
import itertools
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from rich.console import Console
from rich.text import Text

from rayprh.stages.job import Job


def get_log_directory(run_directory: Path) -> Path:
    """Return the directory of a run's logs."""
    return run_directory / "logs"


def _iterate_log_paths(run_directory: Path, stem: str) -> Iterator[Path]:
    """Yield STEM.log, STEM-2.log, STEM-3.log and so on, after creating their directory."""
    (log_directory := get_log_directory(run_directory)).mkdir(parents=True, exist_ok=True)
    yield log_directory / f"{stem}.log"
    for index in itertools.count(2):
        yield log_directory / f"{stem}-{index}.log"


def create_log_file(run_directory: Path, stem: str, content: bytes = b"") -> Path:
    """Write `content` to a new file named after `stem`, and return its path.

    An existing file that already has the same nonempty `content` is returned instead.
    """
    paths = _iterate_log_paths(run_directory, stem)
    while True:
        path = next(paths)
        try:
            with path.open("xb") as file:
                file.write(content)
            return path
        except FileExistsError:
            if content and path.is_file() and path.read_bytes() == content:
                return path


def write_failure_log(run_directory: Path, job: Job, log: str) -> Path:
    """Return the path of a file that contains the `log` of a failed `job`."""
    return create_log_file(run_directory, f"{job.stage.name}-{job.key}", log.encode() or b"no traceback\n")


class RunLog:
    """The log file of one run, `logs/run-TIME.log`, and its messages on `console`. Thread-safe.

    The file is created by the first message. With `verbose`, `console` shows every message.
    """

    def __init__(self, run_directory: Path, console: Console, verbose: bool = False) -> None:
        self.console = console
        self._run_directory, self._verbose = run_directory, verbose
        self._path: Path | None = None
        self._lock = threading.Lock()

    def write_detail(self, message: str) -> None:
        """Append `message` to the file, and print it only if `verbose`."""
        self._append_line(message)
        if self._verbose:
            self.console.print(Text(message, "dim"))

    def write_message(self, message: str, style: str = "") -> None:
        """Append `message` to the file, and print it in the rich `style`."""
        self._append_line(message)
        self.console.print(Text(message, style))

    def _append_line(self, message: str) -> None:
        with self._lock, contextlib.suppress(OSError):  # A full disk is reported by the job that it fails.
            self._path = self._path or create_log_file(
                self._run_directory, time.strftime("run-%Y%m%d-%H%M%S")
            )
            with self._path.open("a", encoding="utf-8", errors="backslashreplace") as file:
                file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} {message}\n")
