"""The wall-clock time of each command, including startup, on the smoke and paper presets."""

import functools
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, require_valid, time_call

COMMANDS = (
    "--help",
    "run smoke --address local",
    "run smoke --address local",
    "report smoke",
    "status smoke",
    "estimate paper",
    "status paper",
    "check wall",
    "check dinov2-s",
    "import episodes.npz",
    "align a1000.npy b1000.npy",
    "align a20000.npy b20000.npy",
    "prune",
)
_ONE_ENCODER = ("encoders=dinov2-s", "train.later_epochs=[]", "controls.second_seed=false")
_TRAINING_CASES = {
    "one training": ("name=one",),
    "eight trainings": (
        "name=eight",
        "seeds=[0, 1]",
        "grid={train.learning_rate: [3e-4, 1e-3], model.depth: [2, 3]}",
    ),
}


def time_command(arguments: Sequence[str], directory: Path, python: str = sys.executable) -> float:
    """Run `rayprh ARGUMENTS` in `directory`, with its default store, and return the elapsed seconds."""
    environment = {name: value for name, value in os.environ.items() if name != "RAYPRH_STORAGE"}
    run_process = functools.partial(
        subprocess.run, cwd=directory, env=environment, capture_output=True, text=True
    )
    result, seconds = time_call(run_process, [python, "-m", "rayprh", *arguments], wall=True)
    require_valid(
        result.returncode == 0, f"rayprh {' '.join(arguments)} failed: {result.stdout}{result.stderr}"
    )
    return seconds


def format_run_arguments(preset: str, overrides: Sequence[str]) -> list[str]:
    """Return the arguments of a local run of `preset` with `overrides`."""
    return ["run", preset, "--address=local", *(f"--set={override}" for override in overrides)]


def compare_training_counts(directory: Path) -> Iterator[Row]:
    """Time one smoke-size training job and a grid of eight: the full study, then only the train stage."""
    for case, overrides in _TRAINING_CASES.items():
        arguments = format_run_arguments("smoke", (*_ONE_ENCODER, *overrides))
        shutil.rmtree(directory / "runs", ignore_errors=True)
        study_seconds = time_command(arguments, directory)
        shutil.rmtree(directory / "runs" / "store" / "train")
        yield {
            "case": case,
            "study_seconds": study_seconds,
            "training_seconds": time_command(arguments, directory),
        }


def run() -> Iterator[Row]:
    """Yield a row for each of `COMMANDS`, and then those of `compare_training_counts`."""
    rng = np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        for stem in ("a1000", "b1000", "a20000", "b20000"):
            np.save(directory / f"{stem}.npy", rng.standard_normal((int(stem[1:]), 384), np.float32))
        frames = rng.integers(0, 256, (20, 50, 64, 64, 3), np.uint8)
        np.savez(directory / "episodes.npz", frames=frames, actions=rng.normal(size=(20, 50, 2)))
        for index, command in enumerate(COMMANDS):
            suffix = " (again)" if command in COMMANDS[:index] else ""
            yield {"case": f"rayprh {command}{suffix}", "seconds": time_command(command.split(), directory)}
        yield from compare_training_counts(directory)
