"""rayprh installed outside the checkout, run on real Ray, and tested with the documented commands."""

import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from cli.documentation import ROOT, extract_blocks, extract_commands

from rayprh.study import Study

pytestmark = pytest.mark.integration


class Installation:
    def __init__(self, directory, requirement):
        self.site, self.working_directory = directory / "site", directory / "project"
        shutil.copytree(ROOT / "sweeps", self.working_directory / "sweeps")
        pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-build-isolation"]
        subprocess.run([*pip, "--target", self.site, requirement], check=True, cwd=self.working_directory)
        assert str(self.site) in self.run_python("-c", "import rayprh; print(rayprh.__file__)").stdout

    def run_python(self, *arguments, **variables):
        environment = os.environ | {"PYTHONPATH": str(self.site)} | variables
        command = [sys.executable, *arguments]
        return subprocess.run(
            command, cwd=self.working_directory, env=environment, capture_output=True, text=True
        )

    def run_rayprh(self, *arguments, **variables):
        return self.run_python(self.site / "bin" / "rayprh", *arguments, **variables)

    def run_smoke(self):
        result = self.run_python("sweeps/full_paper.py", "--preset", "smoke", "--address", "local")
        assert result.returncode == 0, result.stdout + result.stderr
        return result


@pytest.fixture(scope="module")
def installation(tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    shutil.copytree(ROOT / "rayprh", directory / "source" / "rayprh")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, directory / "source")
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation"]
    subprocess.run([*build, "--outdir", directory, directory / "source"], check=True, capture_output=True)
    return Installation(directory, next(directory.glob("*.whl")))


@pytest.fixture(scope="module")
def smoke_process(installation):
    return installation.run_smoke()


@pytest.fixture(scope="module")
def run_directory(installation, smoke_process):
    return installation.working_directory / "runs" / "smoke"


def test_smoke_prints_the_report_path_and_no_warning(smoke_process):
    assert (smoke_process.stdout.splitlines()[-1], smoke_process.stderr) == (
        "Report: runs/smoke/report.html",
        "",
    )


def test_smoke_scores_every_model_and_baseline(run_directory, smoke_process):
    planning = pd.read_csv(run_directory / "tables" / "planning.csv").set_index("model")
    assert set(planning.index) >= {"dinov2-s", "siglip", "resnet18", "random", "no-op", "oracle"}
    assert planning.success_rate.between(0, 1).all() and planning.success_rate["no-op"] == 0
    assert all(model in smoke_process.stdout for model in planning.index)


def test_smoke_writes_every_figure_in_both_formats(run_directory):
    figures = {path.stem for path in run_directory.glob("figures/*.png")}
    assert len(figures) >= 12 and figures == {path.stem for path in run_directory.glob("figures/*.pdf")}


def test_second_run_writes_nothing_and_imports_neither_ray_nor_torch(installation, run_directory):
    def read_modification_times():
        paths = (
            path for path in run_directory.parent.rglob("*.*") if not {"names", "logs"} & set(path.parts)
        )
        return {path: path.stat().st_mtime_ns for path in paths}

    expected, variables = read_modification_times(), {"PYTHONPROFILEIMPORTTIME": "1", "HF_HUB_OFFLINE": "1"}
    result = installation.run_rayprh("run", "smoke", "--address", "local", **variables)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "Nothing to compute" in result.stdout and read_modification_times() == expected
    assert "pyarrow" in imported and not {"ray", "torch"} & imported


def test_unavailable_weights_raise_before_anything_is_written(installation, tmp_path):
    offline = {"HF_HOME": str(tmp_path / "hub"), "HF_HUB_CACHE": str(tmp_path / "hub"), "HF_HUB_OFFLINE": "1"}
    result = installation.run_rayprh(
        "run", "smoke", "--address", "local", "--output", tmp_path / "runs", **offline
    )
    assert result.returncode == 2 and not (tmp_path / "runs").exists()
    assert re.fullmatch(r"error: cannot download the weights of \S+: .*\n", result.stderr)


@pytest.mark.slow
def test_smoke_runs_from_a_git_url_installation(tmp_path):
    installation = Installation(tmp_path, f"git+{ROOT.as_uri()}")
    installation.run_smoke()
    assert "dinov2-s" in (installation.working_directory / "runs" / "smoke" / "report.html").read_text()


@pytest.mark.parametrize(
    "page_name", ["configuration.md", "extending.md", "grids.md", "python.md", "worlds.md"]
)
def test_documented_commands_and_snippets_run(page_name, installation, run_directory):
    page = ROOT / "docs" / page_name
    shutil.copytree(ROOT / "examples", installation.working_directory / "examples", dirs_exist_ok=True)
    program = [*extract_blocks(page, "python"), "import subprocess, sys; from rayprh.cli import app"]
    for arguments in extract_commands(page):
        if arguments[0] == "run":  # Ray requires a separate process.
            program.append(f"subprocess.check_call([sys.executable, '-m', 'rayprh', *{arguments}])")
        else:
            program.append(f"assert not app({arguments}, standalone_mode=False)")
    assert len(program) > 1
    variables = {"RAY_ADDRESS": "local", "RAYPRH_STORAGE": "runs/store", "HF_HUB_OFFLINE": "1"}
    result = installation.run_python("-c", "\n".join(program), **variables)
    assert result.returncode == 0, result.stdout + result.stderr


def test_exported_model_gives_the_same_actions_in_a_new_process(
    installation, run_directory, tmp_path, run_command
):
    storage = run_directory.with_name("store")
    assert (
        run_command("export", "smoke", tmp_path / "policy", "--model", "resnet18", "--storage", storage)[0]
        == 0
    )
    result = installation.run_python(ROOT / "examples" / "plan_with_export.py", tmp_path / "policy")
    study = Study.open("smoke", storage=storage)
    goal, observation = (study.open_env("wall").reset(options={"state": [20.0, y]})[0] for y in (45.0, 30.0))
    expected = study.agent("wall", "resnet18").act(observation, goal["pixels"])
    assert result.returncode == 0, result.stderr
    np.testing.assert_allclose(json.loads(result.stdout), expected, atol=1e-5)
