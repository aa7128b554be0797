"""Compare `rayprh estimate` with a real run: `python -m benchmarks.estimate_accuracy [SWEEP] [OPTION ...]`.

Both commands use a new, empty store. The options, such as `--set` or `--storage`, are passed to both.
The run is on this machine, unless `--cluster` or `--local-autoscaler` is given.
The exit status is 1 if the relative error exceeds `TOLERANCE`.
"""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
import time

from benchmarks.local_autoscaler import Target, start_calibrated_cluster

TOLERANCE = 0.25


def measure_relative_error(sweep: str, options: list[str], target: Target) -> float:
    """Print the estimated and the measured wall time of `sweep`, and return the estimate's relative error."""
    with tempfile.TemporaryDirectory(prefix="rayprh-estimate-") as output_directory:
        options = [sweep, *target.options, *options, "--output", output_directory]
        estimate_command, run_command = (
            [sys.executable, "-m", "rayprh", command, *options, "--address", address]
            for command, address in (("estimate", target.estimate_address), ("run", target.run_address))
        )
        estimate = json.loads(subprocess.check_output([*estimate_command, "--json"], env=target.environment))
        start_time = time.monotonic()
        subprocess.run(run_command, check=True, env=target.environment)
        measured_seconds = time.monotonic() - start_time
    estimated_seconds = estimate["wall_hours"] * 3600
    error = estimated_seconds / measured_seconds - 1
    print(
        f"{sweep}: estimated {estimated_seconds:.0f} s, measured {measured_seconds:.0f} s, "
        f"error {error:+.0%} at {estimate['assumptions']['core_gflops']:.0f} GFLOP/s per core"
    )
    return error


def main() -> None:
    """Run the comparison that the command line selects."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("sweep", nargs="?", default="demo")
    targets = parser.add_mutually_exclusive_group()
    targets.add_argument(
        "--cluster",
        nargs=2,
        metavar=("FILE", "ADDRESS"),
        default=("local", "local"),
        help="simulate the cluster file FILE, and run at ADDRESS",
    )
    targets.add_argument(
        "--local-autoscaler",
        action="store_true",
        help="use Ray's autoscaler with a local node per core, and a local S3 server",
    )
    arguments, options = parser.parse_known_args()
    target = Target(*arguments.cluster)
    with (
        start_calibrated_cluster() if arguments.local_autoscaler else contextlib.nullcontext(target) as target
    ):
        error = measure_relative_error(arguments.sweep, options, target)
    sys.exit(int(abs(error) > TOLERANCE))


if __name__ == "__main__":
    main()
