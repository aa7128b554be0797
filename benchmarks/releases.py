"""Time presets against another installation: `python -m benchmarks.releases PYTHON [PRESET ...]`.

PYTHON is the interpreter of an environment that has another version of rayprh, with its own presets.
Each run uses a new, empty store. Download the encoders' weights first.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.commands import format_run_arguments, time_command


def main() -> None:
    """Print the wall time of each preset in both installations."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path)
    parser.add_argument("presets", nargs="*", default=["smoke", "demo"])
    arguments = parser.parse_args()
    for preset in arguments.presets:
        durations = []
        for python in (sys.executable, str(arguments.python.absolute())):
            with tempfile.TemporaryDirectory() as directory:
                durations.append(time_command(format_run_arguments(preset, ()), Path(directory), python))
        seconds, baseline_seconds = durations
        print(
            f"{preset}: {seconds:.0f} s against {baseline_seconds:.0f} s, {baseline_seconds / seconds:.2f}x"
        )


if __name__ == "__main__":
    main()
