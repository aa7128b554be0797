"""Cache keys are a storage format: the keys of settings that a release supported are stable."""

import json
from pathlib import Path
from typing import Annotated

import pytest

from rayprh.config import Sweep, TrainSpec, load_sweep
from rayprh.config.base import OmitFromKey
from rayprh.encoders import hub
from rayprh.store import Store, compute_cache_key
from rayprh.study import Study

GOLDEN = json.loads((Path(__file__).parents[1] / "data" / "cache-keys-format-1.json").read_text())


def list_missing_jobs(sweep, golden, tmp_path, monkeypatch):
    def pin_repository(family, name, must_resolve):
        source = name.partition("@")[0]
        return {"family": family, "source": source, "revision": golden["revisions"][source]}

    monkeypatch.setattr(hub, "_pin_repository", pin_repository)
    study = Study(sweep, Store(tmp_path), must_resolve=False)
    keys = {job.key for job in study.jobs}
    return [label for label, key in golden["keys"].items() if key not in keys]


@pytest.mark.parametrize("preset", GOLDEN)
def test_format_1_settings_keep_their_keys(preset, tmp_path, monkeypatch):
    sweep = Sweep.model_validate(GOLDEN[preset]["settings"])
    assert list_missing_jobs(sweep, GOLDEN[preset], tmp_path, monkeypatch) == []


def test_smoke_preset_reuses_all_of_its_format_1_results(tmp_path, monkeypatch):
    assert list_missing_jobs(load_sweep("smoke"), GOLDEN["smoke"], tmp_path, monkeypatch) == []


def extend_train_spec(annotation, default):
    return type("TrainSpec", (TrainSpec,), {"__annotations__": {"added": annotation}, "added": default})


def test_later_field_is_omitted_only_at_its_legacy_value():
    extended = extend_train_spec(Annotated[int, OmitFromKey(when=1)], default=2)
    assert compute_cache_key(extended(added=1)) == compute_cache_key(TrainSpec())
    assert compute_cache_key(extended()) != compute_cache_key(TrainSpec())


def test_later_field_without_annotation_raises():
    with pytest.raises(TypeError, match=r"TrainSpec\.added is not a format-1 field"):
        compute_cache_key(extend_train_spec(int, default=1)())
