"""Run the `paper` preset: on the cluster of `ray up cluster.yaml` if it is running, or else on this machine.

python sweeps/full_paper.py [--preset NAME] [--set KEY=VALUE ...] [--storage URI] [--address ADDRESS]
"""

import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))  # Prefer the checkout to an installed copy.

from rayprh.cli import main

if __name__ == "__main__":
    main(["run", "paper", *sys.argv[1:]])
