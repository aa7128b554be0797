import contextlib
from types import SimpleNamespace

import pytest
from cluster.studies import TINY_SWEEP_PATH, compute_study

from rayprh.engine import driver
from rayprh.engine.capacity import NodeGroup
from rayprh.engine.cluster.nodes import RayCluster
from rayprh.engine.scheduling.protocols import Node
from rayprh.engine.work_items import Failure
from rayprh.stages.context import StageContext
from rayprh.study import Study
from rayprh.study.table_writer import write_tables


@pytest.fixture(scope="session")
def reference_output(tmp_path_factory):
    """An output directory with the store and the tables of the tiny sweep."""
    compute_study(TINY_SWEEP_PATH, output := tmp_path_factory.mktemp("reference"))
    return output


@pytest.fixture
def open_tiny_study(tmp_path):
    return lambda *overrides: Study.open(TINY_SWEEP_PATH, overrides, tmp_path / "store")


@pytest.fixture
def without_ray(monkeypatch):
    """Make the driver run each work item in this process, and publish tables without a report.

    Returns the executed `items`, and `before_item`, a hook that may raise.
    """
    hooks = SimpleNamespace(items=[], before_item=lambda item: None)

    class InProcessRunners:
        trial_jobs = ()

        def __init__(self, study, capacity, is_embedded, run_directory, record_metrics):
            self._context = StageContext(study.store, use_gpu=False, threads=1, report_metrics=record_metrics)

        def get_runner(self, job):
            return self

        def prepare(self, submission):
            def run_submission(report_result):
                for item in submission.items:
                    try:
                        hooks.items.append(item)
                        hooks.before_item(item)
                        self._context.run(item.job, item.partitions)
                    except Exception as error:
                        report_result(item, Failure.from_exception(error))
                    else:
                        report_result(item, None)

            return run_submission

        release = release_idle = close = lambda *_: None

    monkeypatch.setattr("rayprh.engine.runners.runner_set.RunnerSet", InProcessRunners)
    monkeypatch.setattr(driver, "open_ray_session", lambda *_: contextlib.nullcontext())
    # One core: concurrent items would share torch's global random generator.
    monkeypatch.setattr(driver, "get_node_groups", lambda *_, **__: [NodeGroup(1, 1, 0)])
    monkeypatch.setattr(RayCluster, "list_nodes", lambda _: [Node("local", 1, 0)])
    monkeypatch.setattr(RayCluster, "__exit__", lambda *_: None)
    monkeypatch.setattr(driver, "publish_report", lambda status, path: write_tables(status, path / "data"))
    return hooks
