"""The fork server and its launcher, with a script in place of Ray's worker."""

import json
import os
import subprocess
import sys

import psutil
import pytest
from cluster.processes import wait_until

from rayprh.engine.fork_server import launcher
from rayprh.engine.fork_server.control import run_fork_server

pytestmark = [
    pytest.mark.integration,
    pytest.mark.skipif(sys.platform != "linux", reason="forks on Linux only"),
]

WORKER = """
import json, os, sys
fields = [os.getpid(), "colorsys" in sys.modules, os.environ["JOB_VARIABLE"], sys.argv[1:]]
print(json.dumps(fields), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def start_launcher(tmp_path_factory):
    directory = tmp_path_factory.mktemp("fork")
    (directory / "worker.py").write_text(WORKER)
    (directory / "fallback.py").write_text("print('fallback')")
    variables = {
        launcher.SOCKET_VARIABLE: str(directory / "s"),
        launcher.FALLBACK_VARIABLE: str(directory / "fallback.py"),
    }

    def start_process(**context):
        flag = "--serialized-runtime-env-context=" + json.dumps({"env_vars": {"JOB_VARIABLE": "1"}} | context)
        command = [
            sys.executable,
            launcher.__file__,
            directory / "worker.py",
            "--port=1",
            flag,
            "--language=PYTHON",
        ]
        return subprocess.Popen(
            command, env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )

    with run_fork_server(directory / "s", ["colorsys", "a_missing_module"]):
        yield start_process


def test_worker_has_preloaded_modules_and_launcher_streams_and_arguments(start_launcher):
    printed, _ = start_launcher().communicate(timeout=120)
    assert json.loads(printed)[1:] == [True, "1", ["--port=1"]]


def test_killing_launcher_kills_worker(start_launcher):
    with start_launcher() as process:
        worker_pid = json.loads(process.stdout.readline())[0]
        process.kill()
        wait_until(lambda: not psutil.pid_exists(worker_pid), "the worker exits", timeout_seconds=120)


def test_unsupported_runtime_environment_uses_ray_setup_script(start_launcher):
    assert start_launcher(command_prefix=["cd", "/", "&&"]).communicate(timeout=120)[0] == b"fallback\n"
