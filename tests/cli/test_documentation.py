"""The links, options, sweeps and settings in the docs match the implementation."""

import re
import typing

import pytest
import typer
import yaml
from cli.documentation import PAGES, ROOT, extract_blocks, extract_commands

from rayprh import __version__
from rayprh.cli import app
from rayprh.config import Sweep, load_sweep


def test_links_point_to_existing_files():
    links = [
        (page, target)
        for page in PAGES
        for target in re.findall(r"\]\((?!http)([^)#]+)", re.sub("`.*?`", "", page.read_text()))
    ]
    assert (
        links and [(page.name, target) for page, target in links if not (page.parent / target).exists()] == []
    )


def test_documented_options_exist():
    commands = typer.main.get_command(app).commands
    documented = {
        (name, argument.partition("=")[0])
        for page in PAGES
        for name, *arguments in extract_commands(page)
        for argument in arguments
        if argument.startswith("--")
    }
    actual = {(name, option) for name in commands for param in commands[name].params for option in param.opts}
    assert documented and documented - actual == set()


def test_readme_make_targets_exist():
    documented = {arguments[0] for arguments in extract_commands(ROOT / "README.md", "make")}
    assert (
        {"demo", "test"}
        <= documented
        <= set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M))
    )


@pytest.mark.parametrize(
    "page", [page for page in PAGES if extract_blocks(page, "yaml")], ids=lambda page: page.name
)
def test_documented_sweeps_load(page, tmp_path):
    for text in extract_blocks(page, "yaml"):
        (tmp_path / "sweep.yaml").write_text(text)
        assert load_sweep(tmp_path / "sweep.yaml", preset=yaml.safe_load(text).get("extends", "demo")).worlds


def iterate_setting_names(annotation):
    for name, field in getattr(annotation, "model_fields", {}).items():
        if not field.exclude:
            yield name
            yield from iterate_setting_names(field.annotation)
    for argument in typing.get_args(annotation):
        yield from iterate_setting_names(argument)


def test_every_setting_is_documented():
    text = "".join(page.read_text() for page in PAGES)
    assert {
        name
        for name in iterate_setting_names(Sweep)
        if not re.search(rf"(?<=[`.]){name}[`.]|\b{name}:", text)
    } == set()


def test_version_is_that_of_the_package_metadata(run_command):
    assert run_command("--version") == (0, f"rayprh {__version__}\n")
    assert f'version = "{__version__}"' in (ROOT / "pyproject.toml").read_text()
