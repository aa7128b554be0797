"""The worker setup script of the test cluster, which avoids repeating imports in each worker.

It runs rayprh's launcher, with the working directory and module path of the job moved into variables
that `run_worker.py` applies after the fork.
"""

import json
import os
import runpy
import sys
from pathlib import Path

FLAG = "--serialized-runtime-env-context="

for index, argument in enumerate(sys.argv):
    if argument.startswith(FLAG):
        context = json.loads(argument.removeprefix(FLAG))
        os.environ.update(context.get("env_vars", {}))
        if command_prefix := context.get("command_prefix"):  # ["cd", DIRECTORY, "&&"]
            os.environ["TEST_WORKING_DIRECTORY"] = command_prefix[1]
        sys.argv[index] = FLAG + "{}"
sys.argv.insert(1, str(Path(__file__).with_name("run_worker.py")))
runpy.run_path(os.environ["TEST_LAUNCHER"], run_name="__main__")
