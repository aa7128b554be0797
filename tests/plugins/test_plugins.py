"""Everything that determines a plugin's behavior is in its digest, and verified when it is loaded."""

import hashlib
import shutil
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch

from rayprh.errors import InputError, RayprhError
from rayprh.plugins import resolve_plugin

CONSTANT = "class Value:\n    number = {}\n"
LINEAR = """
import torch
from pathlib import Path
class Value(torch.nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.load_state_dict(torch.load(Path(__file__).with_name("weights" + ".pt")))
"""


@pytest.fixture(autouse=True)
def isolate_imports(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in [name for name in sys.modules if name.startswith("lab_")]:
        del sys.modules[name]


def resolve_source(directory, source=None):
    if source is not None:
        (directory / "plugin.py").write_text(source)
    return resolve_plugin("plugin.py:Value", directory)


def save_linear_weights(directory, seed):
    torch.manual_seed(seed)
    torch.save(torch.nn.Linear(2, 2).state_dict(), directory / "weights.pt")


def test_self_contained_plugin_keeps_its_format_1_digest(tmp_path):
    source = "import json, numpy, rayprh.envs\n" + CONSTANT.format(1)
    assert resolve_source(tmp_path, source).digest == hashlib.sha256(source.encode()).hexdigest()


@pytest.mark.parametrize("is_on_path", [False, True])
def test_editing_an_indirect_import_changes_digest_and_behavior(tmp_path, is_on_path):
    package = tmp_path / ("installed" if is_on_path else "") / "lab_code"
    package.mkdir(parents=True)
    sys.path += [str(package.parent)] * is_on_path
    (package / "__init__.py").write_text("from .inner import Value\n")
    plugins = []
    for number in (1, 2):
        (package / "inner.py").write_text(CONSTANT.format(number))
        plugins.append(resolve_source(tmp_path, "from lab_code import Value\n"))
        assert plugins[-1].instantiate().number == number
    assert plugins[0].digest != plugins[1].digest


def test_same_named_modules_of_two_plugins_are_isolated(tmp_path):
    plugins = []
    for number in (1, 2):
        (directory := tmp_path / str(number)).mkdir()
        (directory / "lab_helper.py").write_text(CONSTANT.format(number))
        plugins.append(resolve_source(directory, "from lab_helper import Value\n"))
    assert [plugin.instantiate().number for plugin in plugins] == [1, 2]


def test_new_weights_change_the_digest(tmp_path):
    digests = []
    for seed in (0, 1, 0):
        save_linear_weights(tmp_path, seed)
        digests.append(resolve_source(tmp_path, LINEAR).digest)
    assert digests[0] == digests[2] != digests[1]


def test_weights_replaced_after_resolution_raise(tmp_path):
    save_linear_weights(tmp_path, 0)
    plugin = resolve_source(tmp_path, LINEAR)
    save_linear_weights(tmp_path, 1)
    with pytest.raises(RayprhError, match=r"weights\.pt changed after the run started"):
        plugin.instantiate()


def test_weights_from_an_undetected_source_are_verified(tmp_path, monkeypatch):
    source = "import os, torch\nValue = lambda: torch.nn.PReLU(init=float(os.environ['SLOPE']))\n"
    monkeypatch.setenv("SLOPE", "0.1")
    plugin = resolve_source(tmp_path, source)
    monkeypatch.setenv("SLOPE", "0.2")
    assert resolve_source(tmp_path).digest != plugin.digest
    with pytest.raises(RayprhError, match="Value differ"):
        plugin.instantiate()


def test_file_read_by_native_code_at_import_is_a_dependency(tmp_path):
    path = tmp_path / "table.safetensors"
    source = f"from safetensors.numpy import load_file\nT = load_file({str(path)!r})\n" + CONSTANT.format(
        "T['x']"
    )
    for number in (1, 2):
        safetensors.numpy.save_file({"x": np.array([number])}, path)
        assert resolve_source(tmp_path, source).instantiate().number == [number]


def test_copied_project_keeps_its_digest(tmp_path):
    (tmp_path / "a").mkdir()
    save_linear_weights(tmp_path / "a", 0)
    digest = resolve_source(tmp_path / "a", LINEAR).digest
    assert resolve_source(shutil.copytree(tmp_path / "a", tmp_path / "b")).digest == digest


def test_hung_plugin_times_out_and_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("rayprh.timeouts.DEFAULT_TIMEOUT_SECONDS", 0.05)
    with pytest.raises(InputError, match=r"loading plugin\.py:Value timed out"):
        resolve_source(tmp_path, "import time\ntime.sleep(30)\n")


def test_file_that_a_library_opens_at_import_is_not_a_dependency(tmp_path):
    (library_directory := tmp_path / "site-packages").mkdir()
    (tmp_path / "settings.ini").write_text("")
    (library_directory / "lab_library.py").write_text(f"open({str(tmp_path / 'settings.ini')!r}).close()\n")
    sys.path.append(str(library_directory))
    assert resolve_source(tmp_path, "import lab_library\n" + CONSTANT.format(1)).dependencies == ()
