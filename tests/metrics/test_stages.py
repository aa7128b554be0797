"""The alignment stages of a small study, against the metrics applied directly to its models."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from metrics import reference

from rayprh.errors import InputError
from rayprh.metrics import estimate_probe_scores
from rayprh.stages import flat_graphs
from rayprh.stages.context import StageContext
from rayprh.stages.features import FeatureLoader
from rayprh.stages.samples import SampleSpec, get_episodes, get_sample_ids, select_samples
from rayprh.store.parquet import read_table
from rayprh.study import Study

pytestmark = pytest.mark.integration

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
FRONT, BACK = (f"{EXAMPLES_DIRECTORY}/my_encoder.py:{name}" for name in ("Edges", "Pixels"))
SWEEP = f"""
worlds:
  wall: {{episodes: 16, steps: 12, history: 2, frameskip: 1, held_out: 0.5}}
encoders: ["{BACK}", "{FRONT}"]
features: {{patches: 2}}
model: {{depth: 2, heads: 1, head_dim: 8, mlp_dim: 8, inner_width: 8, dropout: 0}}
train: {{epochs: 1}}
align: {{k: 4, other_k: [2], null_draws: 20}}
stitch: {{pairs: [{{front: "{FRONT}", back: "{BACK}"}}], depths: [1], controls: []}}
"""
OPTIONAL_ANALYSIS_OVERRIDES = [
    *(f"align.{name}=true" for name in ("dynamics", "flatten", "probes", "distinct_samples")),
    *(f"controls.{name}=true" for name in ("shuffled_actions", "interchange")),
]
STAGES = {"collect", "encode", "train", "hidden", "references", "graphs", "flat_graphs"}
STAGES |= {"align", "dynamics", "probe", "interchange", "eigenmap"}


def open_study(directory, *overrides):
    (directory / "sweep.yaml").write_text(SWEEP)
    return Study.open(directory / "sweep.yaml", overrides, directory / "store")


def read_rows(study, table):
    rows = [
        entry.tags | tags | row
        for entry in study.graph.entries
        if entry.table == table
        for partition, tags in entry.partition_tags.items()
        for row in read_table(study.get_artifact(entry.job).read(partition, "rows.parquet")).to_pylist()
    ]
    return pd.DataFrame(rows)


def select_row(table, **columns):
    for name, value in columns.items():
        table = table[table[name].isna() if value is None else table[name] == value]
    assert len(table) == 1
    return table.iloc[0]


@pytest.fixture(scope="module")
def study(tmp_path_factory, compute):
    study = open_study(tmp_path_factory.mktemp("alignment"), *OPTIONAL_ANALYSIS_OVERRIDES)
    compute(study, STAGES)
    return study


def load_samples(study, model, distinct=True):
    """Return the loader of the features of `model`, and its held-out samples."""
    spec = SampleSpec(windows=model.env_data.windows, samples=1000, distinct=distinct)
    loader = FeatureLoader(model.features, spec.windows, StageContext(study.store, use_gpu=False))
    return loader, select_samples(loader.dataset, spec)


@torch.no_grad()
def compute_model_tokens(model, loader, selection, sign=1):
    """Return the last frame's tokens (L, N, P, D), with the last action multiplied by `sign`."""
    shards = {samples.shard: loader.load_shard(samples.shard) for samples in selection}
    windows = [
        loader.windowing.slice_window(shards[samples.shard], step, frame)
        for samples in selection
        for step, frame in zip(samples.steps, samples.frames, strict=True)
    ]
    visual, proprio, actions = model.normaliser(
        *(torch.tensor(np.stack(x))[:, :2] for x in zip(*windows, strict=True))
    )
    actions[:, 1] *= sign
    return torch.stack(list(model.hidden_states(model.latent(visual, proprio), actions)))[:, :, -1].numpy()


def compute_tokens(study, name, sign=1):
    """Return `compute_model_tokens` of the final model `name`, and the episodes of the samples."""
    loader, selection = load_samples(study, next(model for model in study.models if model.name == name))
    tokens = compute_model_tokens(study.model("wall", name), loader, selection, sign)
    return tokens, get_episodes(get_sample_ids(selection))


def compute_mutual_knn(tokens_a, tokens_b, pooling, episodes=None):
    graphs_a, graphs_b = (
        [
            reference.find_neighbors(x.mean(1) if pooling == "mean" else x.reshape(len(x), -1), 4, episodes)
            for x in tokens
        ]
        for tokens in (tokens_a, tokens_b)
    )
    return np.mean(list(map(reference.compute_overlap, graphs_a, graphs_b)))


FINAL_PAIR = {"a_model": FRONT, "b_model": BACK, "a_epoch": 1, "b_epoch": 1, "a_control": None, "k": 4}


@pytest.mark.parametrize("pooling", ["mean", "flatten"])
@pytest.mark.parametrize("neighbors", ["all", "other_episodes"])
def test_alignment_and_dynamics_rows_match_reference(study, pooling, neighbors):
    (a, episodes), (a_negated, _), (b, _), (b_negated, _) = (
        compute_tokens(study, name, sign) for name in (FRONT, BACK) for sign in (1, -1)
    )
    pairs = [(a, b), (a_negated, b_negated), (a, b_negated), (a_negated, b)]
    scores = [compute_mutual_knn(*pair, pooling, None if neighbors == "all" else episodes) for pair in pairs]
    columns = FINAL_PAIR | {"pooling": pooling, "neighbours": neighbors}
    alignment = select_row(read_rows(study, "alignment"), **columns, metric="mutual_knn", a_layer=None)
    assert alignment.value == pytest.approx(scores[0])
    dynamics = select_row(read_rows(study, "dynamics"), **columns, layer=None)
    assert dynamics.value == pytest.approx(np.dot(scores, [0.5, 0.5, -0.5, -0.5]))


def test_dynamics_table_has_untrained_shuffled_and_ceiling_pairs(study):
    rows = read_rows(study, "dynamics").fillna({"a_control": "none", "b_control": "none"})
    assert (rows.a_control == rows.b_control).all() and (rows.a_epoch == rows.b_epoch).all()
    assert set(zip(rows.a_model, rows.a_seed, rows.a_epoch, rows.a_control, strict=True)) == {
        (FRONT, 0, 0, "none"),
        (FRONT, 0, 1, "none"),
        (FRONT, 0, 1, "shuffled_actions"),
        (BACK, 1, 0, "none"),
        (BACK, 1, 1, "none"),
    }


def test_laptop_measures_dynamics_alignment_with_every_anchor(tmp_path):
    study = Study.open("laptop", ["worlds=wall"], tmp_path, must_resolve=False)
    labels = {job.label for job in study.jobs if job.stage.name == "dynamics"}
    assert {"wall/mae/seed2 ~ wall/siglip/seed2", "wall/mae/seed1 ~ wall/mae/seed0"} <= labels


def test_interchange_table_has_every_condition_with_distinct_scores(study):
    rows = read_rows(study, "interchange")
    assert set(rows.condition) == {"trained", "untrained", "shuffled_actions", "negated_action", "raw_action"}
    assert rows.value.nunique() == 5
    assert (rows.influence.map(len) == 8).all()


def test_probe_rows_match_probe_of_next_state(study):
    loader, selection = load_samples(study, study.models[0])
    next_states = np.concatenate(
        [loader.dataset.read_steps(s.shard)["state"][s.steps + 2] for s in selection]
    )
    tokens, episodes = compute_tokens(study, BACK)
    expected = estimate_probe_scores(tokens[1].mean(1), {"state": next_states}, episodes)["state"].value
    row = select_row(
        read_rows(study, "probes"), model=BACK, control=None, epoch=1, layer=2, target="next_state"
    )
    assert row.value == pytest.approx(expected, abs=1e-3)


def test_eigenmap_rows_have_current_state(study):
    loader, selection = load_samples(study, study.models[0])
    states = np.concatenate([loader.dataset.read_steps(s.shard)["state"][s.steps + 1] for s in selection])
    rows = read_rows(study, "eigenmaps").query("model == @BACK and epoch == 1")
    np.testing.assert_array_equal(rows[["state_0", "state_1"]], states[:, :2])


def test_distinct_samples_keep_one_window_per_frame(study, monkeypatch):
    loader, _ = load_samples(study, study.models[0])
    read_frames = type(loader.dataset).read_compressed_frames
    # Duplicate the current frame across the first samples of all 12-step episodes.
    monkeypatch.setattr(
        type(loader.dataset),
        "read_compressed_frames",
        lambda self, shard: read_frames(self, shard).take([1 if i % 12 == 1 else i for i in range(96)]),
    )
    frames = defaultdict(list)
    for distinct in (False, True):
        for samples in load_samples(study, study.models[0], distinct)[1]:
            frames[distinct] += (
                loader.dataset.read_compressed_frames(samples.shard).take(samples.frames + 1).to_pylist()
            )
    assert sorted(frames[True]) == sorted(set(frames[False]))
    assert len(frames[True]) <= len(frames[False]) - 7


@pytest.mark.parametrize("buffer_bytes", [1, 1000, 10**6])
def test_flattened_layers_are_independent_of_buffer_size(buffer_bytes, monkeypatch):
    monkeypatch.setattr(flat_graphs, "BUFFER_BYTES", buffer_bytes)
    tokens = torch.randn(5, 10, 4, 3)
    layers = flat_graphs.iterate_flattened_layers(lambda: iter(tokens.split(4, dim=1)), 10)
    np.testing.assert_array_equal(np.stack(list(layers)), tokens.flatten(2))


def test_unknown_env_in_shuffled_worlds_raises_input_error(tmp_path):
    with pytest.raises(InputError, match="shuffled_worlds='wal'; did you mean 'wall'"):
        open_study(tmp_path, "controls.shuffled_worlds=[wal]")


def open_grid_study(directory, grid):
    study = open_study(directory, f"grid={grid}", f'encoders=["{BACK}"]', "stitch.pairs=[]")
    entries = [entry for entry in study.graph.entries if entry.table == "grid_alignment"]
    return study, entries


def test_grid_alignment_matches_reference_on_largest_dataset(tmp_path, compute):
    study, entries = open_grid_study(
        tmp_path, "{worlds.wall.episodes: [8, 16], controls.second_seed: [false]}"
    )
    assert [(entry.tags["a_cell"], entry.tags["b_cell"]) for entry in entries] == [(0, 1)]
    compute(study, {"collect", "encode", "train", "hidden", "references", "graphs", "align"})
    context, large = StageContext(study.store, use_gpu=False), study.cells[1].models[0]
    tokens = [
        compute_model_tokens(
            context.load_model(cell.models[0].weights, "epoch-0001"), *load_samples(study, large, False)
        )
        for cell in study.cells
    ]
    row = select_row(read_rows(study, "grid_alignment"), neighbours="all")
    assert (row.episodes, row.value) == (8, pytest.approx(compute_mutual_knn(*tokens, "mean")))


def test_grid_alignment_ignores_axes_that_share_models(tmp_path):
    _, entries = open_grid_study(tmp_path, "{model.depth: [2, 3], plan.tasks: [2, 3]}")
    assert {(entry.tags["a_cell"], entry.tags["b_cell"]) for entry in entries} == {(0, 2)}


def test_grid_alignment_never_measures_on_training_episodes(tmp_path):
    study, entries = open_grid_study(tmp_path, "{worlds.wall.held_out: [0.75, 0.25]}")
    assert {entry.job.inputs["a_vectors"].inputs["data"] for entry in entries} == {
        study.cells[1].datasets[0].data
    }


def test_grid_alignment_skips_different_windows_with_reason(tmp_path):
    study, entries = open_grid_study(tmp_path, "{worlds.wall.history: [1, 2]}")
    assert not entries
    assert {pair.reason for pair in study.skipped_alignments} == {"their history or frameskip differs"}
