import pytest

from rayprh.analysis.run_data import RunData
from rayprh.report.build import build_sections


@pytest.fixture
def build_items(tmp_path):
    """A function from a `SyntheticRun` or a run directory to the report's items by name, unrendered."""

    def build(run):
        directory = run.write(tmp_path) if hasattr(run, "write") else run
        return {
            item.name: item
            for section in build_sections(RunData(directory / "data"))
            for item in section.items
        }

    return build
