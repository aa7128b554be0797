"""Run a sweep from Python."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from rayprh.config.loading import Overrides, load_sweep
from rayprh.config.overrides import convert_to_raw
from rayprh.engine.cluster.store_location import resolve_store_location
from rayprh.errors import InputError, RayprhError
from rayprh.study import Study

_ERROR_PREFIX = "error: "
_MAX_ERROR_LENGTH = 4000


@dataclass(frozen=True)
class SweepResult:
    """A finished run.

    Attributes:
        run_directory: The directory of the report, tables and figures.
        sweep, overrides, storage: The arguments of `Study.open` for this run.
    """

    run_directory: Path
    sweep: str | Path
    overrides: Overrides
    storage: str | Path

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.run_directory / "report.html"

    @cached_property
    def data(self) -> dict[str, pd.DataFrame]:
        """The raw tables, such as "episodes" and "training", by name."""
        return {
            path.stem: pd.read_parquet(path) for path in sorted(self.run_directory.glob("data/*.parquet"))
        }

    @cached_property
    def tables(self) -> dict[str, pd.DataFrame]:
        """The report's tables, such as "planning" and "grid", and the raw tables with other names."""
        paths = sorted(self.run_directory.glob("tables/*.csv"))
        return self.data | {path.stem: pd.read_csv(path) for path in paths}

    @cached_property
    def study(self) -> Study:
        """The study, for its models, datasets, tasks and hidden states."""
        return Study.open(self.sweep, self.overrides, self.storage)


def _format_overrides(overrides: Overrides) -> list[str]:
    if not isinstance(overrides, Mapping):
        return list(overrides)
    values = {key: json.dumps(convert_to_raw(value), ensure_ascii=False) for key, value in overrides.items()}
    return [f"{key}={overrides[key] if key == 'name' else text}" for key, text in values.items()]


def _run_command(arguments: list[str], quiet: bool) -> None:
    """Run `rayprh ARGUMENTS` in a subprocess, isolated from the caller's Ray and signal handlers."""
    environment_variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "PYTHONUNBUFFERED": "1",
    }
    command, failures = [sys.executable, "-m", "rayprh", *arguments], []
    with (
        tempfile.TemporaryFile("w+", errors="replace") as stderr,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=stderr, env=environment_variables, text=True
        ) as process,
    ):
        try:
            for line in process.stdout or ():
                failures += [line] * line.startswith("FAILED ")
                if not quiet:
                    print(line, end="", flush=True)
        except BaseException:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
            raise
        if process.wait():
            stderr.seek(0)
            details = "".join(failures) or stderr.read().rpartition(_ERROR_PREFIX)[2]
            message = details.strip()[-_MAX_ERROR_LENGTH:] or "the run is incomplete; see `rayprh status`"
            raise (InputError if process.returncode == 2 else RayprhError)(message)


def run_sweep(
    sweep: str | Path,
    overrides: Overrides = (),
    storage: str | Path | None = None,
    output: str | Path = "runs",
    address: str | None = None,
    quiet: bool = False,
) -> SweepResult:
    """Compute a sweep's missing results and write its report, as `rayprh run` does.

    Args:
        sweep: A preset's name or a sweep file.
        overrides: A mapping from dotted keys to values, or KEY=VALUE strings.
        storage: The store. Default: `RAYPRH_STORAGE`, the running cluster's bucket, or `output`/store.
        output: The parent of the run directory.
        address: As `--address`. Default: `RAY_ADDRESS`, the running cluster, or this machine.
        quiet: Print no progress.

    Raises:
        InputError: A setting or a file cannot be used.
        RayprhError: A job failed. The other results are stored, and the report is written.
    """
    settings = load_sweep(sweep, overrides := overrides or ())
    address, output = address or os.environ.get("RAY_ADDRESS"), Path(output).absolute()
    storage = resolve_store_location(storage or os.environ.get("RAYPRH_STORAGE"), output, address)
    options = [f"--set={text}" for text in _format_overrides(overrides)] + [f"--address={address}"] * bool(
        address
    )
    _run_command(["run", *options, f"--storage={storage}", f"--output={output}", "--", str(sweep)], quiet)
    return SweepResult(output / settings.slug, sweep, overrides, storage)
