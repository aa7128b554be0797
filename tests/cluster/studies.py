"""Studies computed in this process without Ray: the results that every run on Ray must reproduce."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from reference.serial_execution import run_pending_jobs

from rayprh.stages.context import StageContext
from rayprh.study import Study
from rayprh.study.status import StudyStatus
from rayprh.study.table_writer import write_tables

TINY_SWEEP_PATH = Path(__file__).parent / "tiny.yaml"


def compute_study(sweep, output, overrides=(), stages=None):
    """Compute the jobs of `stages`, or all, on one thread, and write the tables under `output`."""
    import torch

    study, thread_count = Study.open(sweep, overrides, output / "store"), torch.get_num_threads()
    run_pending_jobs(study, StageContext(study.store, use_gpu=False, threads=1).run, stages)
    torch.set_num_threads(thread_count)
    write_tables(StudyStatus(study), output / study.sweep.slug / "data")
    return study


def copy_store(source, output, excluded_stages=()):
    shutil.copytree(source / "store", output / "store", ignore=shutil.ignore_patterns(*excluded_stages))
    return output / "store"


def read_tables(run_directory):
    tables = {path.stem: pq.read_table(path).to_pylist() for path in run_directory.glob("data/*.parquet")}
    assert tables["episodes"]
    return tables


def assert_ddp_matches_reference(output, reference_output):
    """Check that two ranks trained the tiny sweep under `output`, with single-worker losses."""
    (record_path,) = output.glob("store/train/*/epoch-0002.receipt")
    assert json.loads(record_path.read_text())["info"]["provenance"]["world_size"] == 2
    actual, expected = (read_tables(path / "tiny")["training"] for path in (output, reference_output))
    for name in ("train_loss", "val_loss"):  # Epoch 0 has no training loss.
        assert [row[name] or 0 for row in actual] == pytest.approx(
            [row[name] or 0 for row in expected], rel=1e-5
        )
