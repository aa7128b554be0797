import pytest
import torch
import typer
import yaml
from data_import import source_files as sources

from rayprh.cli.import_ import import_
from rayprh.config.loading import validate_sweep
from rayprh.errors import InputError
from rayprh.store import Store
from rayprh.study import Study


@pytest.fixture(autouse=True)
def use_one_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def run_import(store, capsys):
    """Run `rayprh import`, and return its output and the `worlds` section that it prints."""
    app = typer.Typer()
    app.command()(import_)

    def run_command(*arguments):
        capsys.readouterr()
        typer.main.get_command(app).main(
            [*map(str, arguments), "--storage", str(store)], standalone_mode=False
        )
        output = capsys.readouterr().out
        return output, yaml.safe_load(output[output.index("worlds:\n") :])["worlds"]

    return run_command


@pytest.fixture
def import_key(run_import, store):
    def import_and_get_key(source, *options):
        run_import(source, "--name", "demo", "--replace", *options)
        return store.read_record("dataset", "demo")["key"]

    return import_and_get_key


@pytest.fixture
def get_import_error(run_import, store):
    """Run an import that must fail without changing the store, and return its error message."""

    def run_command(*arguments):
        before = sources.read_store_files(store)
        with pytest.raises(InputError) as error_info:
            run_import(*arguments)
        assert sources.read_store_files(store) == before
        return str(error_info.value)

    return run_command


@pytest.fixture
def open_study(store):
    """Open a study whose only environment, "demo", has the given settings. No weights are resolved."""

    def open_env_study(**settings):
        sweep = {
            "name": "test",
            "worlds": {"demo": settings},
            "encoders": ["resnet18"],
            "align": {"k": 1, "other_k": []},
        }
        return Study(validate_sweep(sweep), store, must_resolve=False)

    return open_env_study
