"""A store written by each released format must be fully readable under its original cache keys."""

import shutil
from pathlib import Path

import pytest

from rayprh.report import build_report
from rayprh.stages.context import StageContext
from rayprh.stages.features import FeatureLoader
from rayprh.study import Study
from rayprh.study.status import StudyStatus
from rayprh.study.table_writer import write_tables
from rayprh.training.trainer import Trainer


@pytest.fixture(scope="module", params=["store-format-1.tar.gz"])
def study(request, tmp_path_factory):
    directory = tmp_path_factory.mktemp("released")
    shutil.unpack_archive(Path(__file__).parents[1] / "data" / request.param, directory)
    return Study.open(directory / "sweep.yaml", storage=directory / "store")


def test_keys_are_unchanged_and_every_file_is_readable(study):
    root = Path(study.store.filesystem.uri)
    assert {study.get_artifact(job).directory for job in study.jobs} == {
        path.parent.relative_to(root).as_posix() for path in root.glob("*/*/manifest.json")
    }
    assert not StudyStatus(study).pending
    artifacts = {study.get_artifact(job) for job in study.jobs}
    read = [
        a.read(partition, name)
        for a in artifacts
        for partition in a.list_partitions()
        for name in a.read_metadata(partition).files
    ]
    assert len(read) == len(list(root.glob("*/*/files/*")))


def test_models_reproduce_their_stored_losses(study):
    context = StageContext(study.store, use_gpu=False)
    for model in study.models:
        job, partition = model.weights, model.weights.partitions[-1]
        loader = FeatureLoader(model.features, job.spec.windows, context).create_loader("val", job.spec.train)
        loss = Trainer(context.load_model(job, partition), job.spec.train, seed=0).validate(loader, 0)[
            "val_loss"
        ]
        assert loss == pytest.approx(
            study.get_artifact(job).read_metadata(partition).info["history"][-1]["val_loss"], rel=1e-4
        )


def test_report_builds(study, tmp_path):
    write_tables(StudyStatus(study), tmp_path / "data")
    assert "puck" in build_report(tmp_path).read_text()
