import functools

import huggingface_hub.constants
import pytest

from rayprh.engine.simulation.simulator import RunSimulator
from rayprh.engine.simulation.virtual_cluster import create_reference_cluster
from rayprh.study import Study


@pytest.fixture(scope="session")
def open_preset(tmp_path_factory):
    """Open a preset on an empty store, without resolving its encoders."""
    storage = tmp_path_factory.mktemp("store")

    @functools.cache
    def open_study(name, *overrides):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
            return Study.open(name, overrides, storage, must_resolve=False)

    return open_study


@pytest.fixture(scope="session")
def paper(open_preset):
    return open_preset("paper")


@pytest.fixture(scope="session")
def smoke(open_preset):
    return open_preset("smoke")


@pytest.fixture(scope="session")
def create_simulator():
    """Create a simulator of all jobs of a study. `rates` and `settings` override its resources."""

    def create_study_simulator(study, cluster=None, rates=None, settings=None, **options):
        resources = study.sweep.resources
        update = {"rates": resources.rates.model_copy(update=rates)} | (settings or {})
        pending = {job: list(job.partitions) for job in study.jobs if job.partitions}
        return RunSimulator(
            pending, resources.model_copy(update=update), cluster or create_reference_cluster(), **options
        )

    return create_study_simulator


@pytest.fixture(scope="session")
def paper_run(paper, create_simulator):
    """The paper on 16 GPUs at the default rates, which include node startup and interruptions."""
    return create_simulator(paper).run()
