"""Timeouts of calls into environments and plugins."""

import subprocess
import sys
import threading
import time

import pytest

from rayprh.engine.runners.watchdog import watch_external_calls
from rayprh.plugins import resolve_plugin
from rayprh.prefetch import prefetch_map

PLUGIN = """
def solve(callback):
    return step(callback)

def step(callback):
    return callback()
"""


@pytest.fixture
def solve(tmp_path):
    (tmp_path / "solver.py").write_text(PLUGIN)
    return resolve_plugin("solver.py:solve", tmp_path, instantiate=False).load()


def test_hung_plugin_call_is_named_with_its_line(solve, tmp_path):
    descriptions, has_timed_out = [], threading.Event()

    def handle_timeout(description, stack):
        descriptions.append(description)
        has_timed_out.set()

    with watch_external_calls(0.05, handle_timeout, tmp_path / "stacks"):
        solve(lambda: has_timed_out.wait(60))
    assert descriptions == ["step (solver.py:6)"]
    assert not (tmp_path / "stacks").exists()


def test_many_short_plugin_calls_do_not_time_out(solve, tmp_path):
    descriptions = []
    with watch_external_calls(
        0.08, lambda description, _: descriptions.append(description), tmp_path / "stacks"
    ):
        for _ in range(200):
            solve(lambda: time.sleep(0.001))
    assert not descriptions


def test_plugin_that_waits_on_rayprh_does_not_time_out(solve, tmp_path):
    descriptions = []
    with watch_external_calls(
        0.08, lambda description, _: descriptions.append(description), tmp_path / "stacks"
    ):
        solve(lambda: list(prefetch_map(time.sleep, [0.25], ahead=0)))
    assert not descriptions


@pytest.mark.integration
def test_call_that_holds_gil_exits_process_with_its_stack(tmp_path):
    script = """
import ctypes, pathlib, sys, time
from rayprh.engine.runners import watchdog
watchdog.GIL_GRACE_SECONDS = 2
def hold_gil():
    ctypes.PyDLL(None).sleep(600)
with watchdog.watch_external_calls(0.1, print, pathlib.Path(sys.argv[1])):
    time.sleep(0.5)
    hold_gil()
"""
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "stacks"], timeout=300).returncode == 1
    assert "hold_gil" in (tmp_path / "stacks").read_text()
