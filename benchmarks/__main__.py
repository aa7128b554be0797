"""`make bench`, or `python -m benchmarks [CASE ...]`: print each row as it finishes, and write JSON."""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.harness import run_case

GPU_CASES = ("cem", "step", "encoding", "fp8")
CASES = (
    "rollout",
    *GPU_CASES,
    "shapes",
    "training",
    "recipe",
    "loader",
    "evaluation",
    "neighbors",
    "environments",
    "stages",
    "actors",
    "commands",
    "importing",
)


def main() -> None:
    """Run the cases named on the command line, or all of them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)}; gpu means {', '.join(GPU_CASES)}"
    )
    parser.add_argument("--json", type=Path, default=Path("runs/benchmarks.json"))
    arguments, results = parser.parse_args(), {}
    names = [name for case in arguments.cases or CASES for name in (GPU_CASES if case == "gpu" else [case])]
    if unknown_names := set(names) - set(CASES):
        parser.error(f"no case {unknown_names.pop()!r}; choose from gpu, {', '.join(CASES)}")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for name in names:
        # One process per case separates their peak memory.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            results[name] = pool.submit(run_case, name).result()
        arguments.json.write_text(json.dumps(results, indent=1))
    print(f"Written to {arguments.json}")


if __name__ == "__main__":
    main()
