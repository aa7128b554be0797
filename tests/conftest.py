from pathlib import Path

import pytest
from reference.serial_execution import run_pending_jobs

from rayprh.cli import main
from rayprh.stages.context import StageContext
from rayprh.study import Study

EXAMPLE_SWEEP = Path(__file__).parents[1] / "examples" / "my_sweep.yaml"


@pytest.fixture(scope="session")
def compute():
    """Run the pending jobs of a study, or of some of its stages, in this process on the CPU."""

    def compute_jobs(study, stages=None):
        run_pending_jobs(study, StageContext(study.store, use_gpu=False).run, stages)

    return compute_jobs


@pytest.fixture(scope="session")
def example():
    """Open the example sweep, which requires no download, on a given store."""
    return lambda storage, *overrides: Study.open(EXAMPLE_SWEEP, overrides, storage)


@pytest.fixture
def run_command(capsys, monkeypatch):
    """Run `rayprh ARGUMENTS` in this process, and return its exit status and output."""
    monkeypatch.delenv("RAYPRH_STORAGE", raising=False)
    monkeypatch.setattr("rayprh.engine.cluster.address.get_current_cluster", lambda: None)

    def run_main(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_info:
            main(list(map(str, arguments)))
        return exit_info.value.code or 0, "".join(capsys.readouterr())

    return run_main
