"""Commands under test. Each runs in a new session, so that its descendants can be found and killed."""

import contextlib
import ipaddress
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
STUBS = Path(__file__).parent / "stubs"
TIMEOUT_SECONDS = 1500  # Expires only if a process hangs.


def wait_until(condition, description, timeout_seconds=TIMEOUT_SECONDS):
    deadline = time.monotonic() + timeout_seconds
    while not condition():
        assert time.monotonic() < deadline, f"timed out waiting until {description}"
        time.sleep(0.2)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def create_isolated_environment(home):
    """Return variables that confine Ray and AWS clients to `home`, fake credentials and loopback."""
    home.mkdir(parents=True, exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # Without it Ray probes cloud metadata addresses.
    excluded_prefixes = ("RAY", "AWS_", "XDG_CACHE", "WANDB_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(excluded_prefixes)}
    return inherited | {
        "HOME": str(home),
        "TMPDIR": str(home),
        "HF_HOME": os.environ.get("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
        "PATH": os.pathsep.join([str(STUBS / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": os.pathsep.join([str(STUBS), str(ROOT)]),
        "PYTHONUNBUFFERED": "1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{find_free_port()}",
        "AWS_ACCESS_KEY_ID": "testing",
        "AWS_SECRET_ACCESS_KEY": "a-secret-for-tests",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "disabled",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def kill_processes(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def list_listening_addresses(processes):
    addresses = set()
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            for connection in process.net_connections():
                if connection.status == psutil.CONN_LISTEN:
                    address = ipaddress.ip_address(connection.laddr.ip)
                    addresses.add(getattr(address, "ipv4_mapped", None) or address)
    return addresses


class Command:
    def __init__(self, arguments, environment, directory, **options):
        descriptor, name = tempfile.mkstemp(".log", "command-", environment["HOME"])
        self._log_path = Path(name)
        self.process = subprocess.Popen(
            list(map(str, arguments)),
            env=environment,
            cwd=directory,
            stdout=descriptor,
            stderr=descriptor,
            start_new_session=True,
            **{"stdin": subprocess.DEVNULL} | options,
        )
        os.close(descriptor)

    @property
    def output(self):
        return self._log_path.read_text()

    def wait_until(self, condition, description):
        wait_until(lambda: condition() or self.process.poll() is not None, description)
        assert condition(), f"the command exited before {description}:\n{self.output}"

    def wait_for_exit(self, expected_code=0):
        assert self.process.wait(TIMEOUT_SECONDS) == expected_code, self.output
        return self.output

    def list_processes(self):
        processes = set()
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if os.getsid(process.pid) == self.process.pid and process.status() != psutil.STATUS_ZOMBIE:
                    processes |= {process, *process.children(recursive=True)}
        return processes

    def close(self):
        while processes := self.list_processes():
            kill_processes(processes)
        self.process.communicate()


class Shell:
    """Starts commands with one `environment` and working `directory`, and kills them when it is closed."""

    def __init__(self, environment, directory):
        self.environment, self.directory, self._commands = environment, directory, []

    def start_command(self, *arguments, directory=None):
        self._commands.append(Command(arguments, self.environment, directory or self.directory))
        return self._commands[-1]

    def start_rayprh(self, *arguments, overrides=()):
        options = [f"--set={override}" for override in overrides]
        return self.start_command(sys.executable, "-m", "rayprh", *arguments, *options)

    def close(self):
        for command in self._commands:
            command.close()
