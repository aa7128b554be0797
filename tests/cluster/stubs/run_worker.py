"""Run a forked worker of the test cluster with the job's copy of rayprh, and the CPU in place of a GPU."""

import os
import runpy
import sys

os.chdir(os.environ.get("TEST_WORKING_DIRECTORY", "."))
sys.path[:0] = os.environ["PYTHONPATH"].split(os.pathsep)
if os.environ["TEST_NODE_TYPE"] == "gpu":
    import torch

    from rayprh.stages.context import StageContext

    StageContext._device = torch.device("cpu")
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
