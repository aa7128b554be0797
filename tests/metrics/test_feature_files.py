import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from metrics import reference
from numpy.testing import assert_allclose, assert_array_equal
from safetensors.torch import save_file

from rayprh.data.feature_files import read_features
from rayprh.errors import InputError
from rayprh.metrics import METRICS
from rayprh.stages.align_files import align_files

X = np.random.default_rng(0).standard_normal((120, 6)).astype(np.float32)
Y = X + 0.3 * np.random.default_rng(1).standard_normal(X.shape).astype(np.float32)
IDS = np.array([f"sample-{row}" for row in range(120)])
EPISODES = np.arange(12).repeat(10)
TABLE = pd.DataFrame(X.astype(float)).add_prefix("f")


def write_features(path, **arrays):
    suffix = path.suffix.lower()
    if suffix in (".npy", ".npz"):
        with path.open("wb") as file:
            np.save(file, *arrays.values()) if suffix == ".npy" else np.savez_compressed(file, **arrays)
    elif suffix in (".safetensors", ".pt"):
        save = torch.save if suffix == ".pt" else save_file
        save({name: torch.as_tensor(values) for name, values in arrays.items()}, path)
    else:
        for name, values in arrays.items():
            if isinstance(values, np.ndarray) and values.ndim == 2:
                arrays[name] = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
        pq.write_table(pa.table(arrays), path, row_group_size=50)
    return str(path)


def write_table(path, table):
    table.to_csv(path, index=False) if path.suffix == ".csv" else table.to_parquet(path)
    return str(path)


def get_scores(result):
    return {name: value for name, value in result.items() if not name.endswith("columns")}


BINARY_NAMES = ["x.npy", "x.npz", "x.pt", "x.safetensors", "x.parquet", "a:b.NPY", "x.PARQUET"]


@pytest.mark.parametrize("name", BINARY_NAMES)
def test_binary_format_round_trips(tmp_path, name):
    features = read_features(write_features(tmp_path / name, x=X))
    assert_array_equal(features.values, X)
    assert features.ids is None and features.episodes is None


@pytest.mark.parametrize("name", BINARY_NAMES)
@pytest.mark.parametrize("fraction", [0, 0.01, 0.5])
def test_truncated_file_raises_input_error(tmp_path, name, fraction):
    path = tmp_path / name
    write_features(path, x=X)
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=f"{name}: cannot be read"):
        read_features(str(path))


@pytest.mark.parametrize("name", ["x.safetensors", "x.Parquet", "x.npz", "x.pt"])
def test_name_selects_one_of_several_arrays(tmp_path, name):
    path = write_features(tmp_path / name, id=np.arange(120), episode=EPISODES, mean_1=X, **{"mean:2": Y})
    features = read_features(f"{path}:mean:2")
    assert_array_equal(features.values, Y)
    assert_array_equal(features.ids, np.arange(120))
    assert_array_equal(features.episodes, EPISODES)
    for ambiguous_reference in (path, f"{path}:mean_3"):
        with pytest.raises(InputError, match=r"mean_1, mean:2|mean:2, mean_1"):
            read_features(ambiguous_reference)


@pytest.mark.parametrize("values", [X, np.stack([X, Y], axis=1)])
def test_parquet_list_column_takes_precedence_over_scalar_columns(tmp_path, values):
    features = read_features(write_features(tmp_path / "x.parquet", x=values.tolist(), step=EPISODES))
    assert_array_equal(features.values, values)


def test_bfloat16_is_read_as_float32(tmp_path):
    rounded = torch.from_numpy(X).bfloat16()
    assert_array_equal(
        read_features(write_features(tmp_path / "x.safetensors", x=rounded)).values, rounded.float()
    )


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (torch.from_numpy(X), X),
        (list(torch.from_numpy(X)), X),
        ((torch.from_numpy(X), torch.from_numpy(Y)), np.stack([X, Y], axis=1)),
        (
            {
                "feats": torch.from_numpy(X),
                "mask": torch.ones(120, 9),
                "loss": torch.ones(()),
                "num_params": 5,
            },
            X,
        ),
    ],
    ids=["tensor", "samples", "layers", "platonic-rep"],
)
def test_torch_containers_are_read(tmp_path, contents, expected):
    torch.save(contents, tmp_path / "x.pt")
    assert_array_equal(read_features(str(tmp_path / "x.pt")).values, expected)


def test_torch_file_with_other_objects_is_rejected(tmp_path):
    torch.save({"feats": torch.ones(4, 2), "model": torch.nn.Linear(1, 1)}, tmp_path / "x.pt")
    with pytest.raises(InputError, match="weights_only=True"):
        read_features(str(tmp_path / "x.pt"))


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
@pytest.mark.parametrize(
    ("name", "values"),
    [
        *(
            (name, np.arange(120) * 3)
            for name in ("index", "Unnamed: 0", "level_0", "image_id", "Frame", "label")
        ),
        ("timestamp", np.arange(120) / 30),
        ("sample", np.random.default_rng(2).permutation(120) + 1.0),
        ("note", IDS),
    ],
)
def test_metadata_column_is_ignored_and_reported(tmp_path, suffix, name, values):
    features = read_features(write_table(tmp_path / f"x{suffix}", TABLE.assign(**{name: values})))
    assert_array_equal(features.values, X)
    assert (features.columns, features.ignored_columns) == (list(TABLE), [name])


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_label_names_are_case_insensitive(tmp_path, suffix):
    features = read_features(
        write_table(tmp_path / f"x{suffix}", TABLE.assign(ID=range(120), Episode=EPISODES))
    )
    assert_array_equal(features.values, X)
    assert_array_equal(features.ids.astype(int), range(120))
    assert_array_equal(features.episodes, EPISODES)


def test_named_pandas_index_is_ignored(tmp_path):
    table = TABLE.set_index(pd.Index(np.arange(120) / 7, name="position"))
    assert_array_equal(read_features(write_table(tmp_path / "x.parquet", table)).values, X)


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_ambiguous_integer_column_requires_explicit_selection(tmp_path, suffix):
    path = write_table(tmp_path / f"x{suffix}", TABLE.assign(count=EPISODES))
    with pytest.raises(InputError, match="column 'count' contains integers"):
        read_features(path)
    assert read_features(f"{path}:*").columns == [*TABLE, "count"]
    assert read_features(f"{path}:*,!count").columns == read_features(f"{path}:f*").columns == list(TABLE)


def test_align_prints_columns_and_scores_independent_tables_at_chance(tmp_path, run_command):
    matrices = reference.normalize_rows(np.random.default_rng(0).normal(size=(600, 64))).reshape(2, 300, 64)
    paths = [
        write_table(tmp_path / f"{index}.parquet", pd.DataFrame(matrix).add_prefix("feature_").reset_index())
        for index, matrix in enumerate(matrices)
    ]
    exit_status, output = run_command("align", *paths)
    lines = dict(line.split(maxsplit=1) for line in output.splitlines())
    assert exit_status == 0
    assert lines["a_columns"].startswith("feature_0,") and lines["a_ignored_columns"] == "index"
    assert float(lines["mutual_knn"]) == pytest.approx(10 / 299, abs=0.01)
    assert abs(float(lines["unbiased_cka"])) < 0.02


def write_spreadsheet(path):
    rows = TABLE.assign(id=IDS).to_csv(sep=";", decimal=",", index=False).splitlines()
    lines = ["sep=;", "Features;;;;;;", ";;;;;;", *rows[:50], ";;;;;;", *rows[50:], ";;;;;;", ""]
    path.write_text(";\r\n".join(lines), encoding="utf-8-sig", newline="")


CSV_WRITERS = {
    "savetxt": lambda path: np.savetxt(path, X, delimiter=","),
    "savetxt with spaces": lambda path: np.savetxt(path, X),
    "savetxt with header": lambda path: np.savetxt(path, np.c_[EPISODES, X], header="episode a b c d e f"),
    "pandas": TABLE.to_csv,
    "pandas with tabs": lambda path: TABLE.to_csv(path, sep="\t"),
    "pandas with default names": pd.DataFrame(X).to_csv,
    "pandas with default names and no index": lambda path: pd.DataFrame(X).to_csv(path, index=False),
    "pandas without header": lambda path: TABLE.to_csv(path, header=False),
    "quoted decimal commas": lambda path: TABLE.to_csv(path, decimal=",", index=False),
    "R without index name": lambda path: TABLE.to_csv(path, index_label=False, quoting=2),
    "units below header": lambda path: path.write_text(TABLE.to_csv().replace("f5\n", "f5\n,m,m,m,m,m,m\n")),
    "spreadsheet": write_spreadsheet,
}


@pytest.mark.parametrize("name", CSV_WRITERS)
def test_csv_dialect_is_read_exactly(tmp_path, name):
    CSV_WRITERS[name](tmp_path / "x.csv")
    assert_array_equal(read_features(str(tmp_path / "x.csv")).values.astype(np.float32), X)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "no rows of numbers"),
        (b"a,b,c\n1.5,2.5,1.0\n3.5,x,1.5\n0.5,0.1,2.0\n", "line 3: 'x' in column 'b'"),
        (b"a,b,c\n1.5,2.5,1.0\n3.5,,1.5\n0.5,0.1,2.0\n", "line 3: the missing value in column 'b'"),
        ("a,b\n1.5,2\u00a0000.5\n3.5,1\u00a0500.5\n".encode(), "line 2: .* in column 'b'"),
        (b"a,b\n1.5,2.5\n3.5,0.5,1.5\n", "line 3"),
        (b"a,b\n1.5,2.5\n3.5,0.5\n1.5\n", "line 4 has 1 values"),
        (b"a;b\n1,234;2,500\n3,000;1,111\n", "thousands separator"),
        (b"name,a,b\np,1.5,2.5\nq,1.5,0.5\nTotal,3.0,3.0\n", "'Total', so it is not a sample"),
        ("a,b\n1.5,2.5\n".encode("utf-16"), "save it as CSV UTF-8"),
    ],
)
def test_invalid_csv_error_names_cause(tmp_path, contents, message):
    (tmp_path / "x.csv").write_bytes(contents)
    with pytest.raises(InputError, match=message):
        read_features(str(tmp_path / "x.csv"))


@pytest.mark.parametrize(
    ("name", "arrays", "message"),
    [
        ("x.npy", {"x": np.array([[{}]])}, "cannot be read"),
        ("x.npz", {"x": np.array([[{}]])}, "cannot be read"),
        ("x.npy", {"x": np.ones((2, 3, 4, 5))}, r"shape \(2, 3, 4, 5\)"),
        ("x.xlsx", {"x": X}, "ending in .npy"),
        ("x.safetensors", {"x": X, "episode": EPISODES[1:]}, "120 rows"),
        ("x.parquet", {"x": [[1.0], [1.0, 2.0]]}, "vary in length"),
        ("x.parquet", {"x": [[1.0], None]}, "1 missing"),
        ("x.parquet", {"x": [[1], [None]]}, "1 missing"),
        ("x.parquet", {"x": [1.5, None]}, "1 missing"),
        ("x.parquet", {"x": X[:0]}, "no rows"),
        ("x.parquet", {"id": IDS}, "no features"),
        ("x.parquet", {"x": X, "id": EPISODES}, "id 0 occurs 10 times"),
    ],
)
def test_invalid_file_error_names_file_and_cause(tmp_path, name, arrays, message):
    with pytest.raises(InputError, match=f"{name}: .*{message}"):
        read_features(write_features(tmp_path / name, **arrays))


def test_missing_file_raises_input_error(tmp_path):
    with pytest.raises(InputError, match=r"x\.parquet: no such file"):
        read_features(f"{tmp_path}/x.parquet:mean_1")


def test_align_returns_every_metric_with_interval_and_null(tmp_path):
    result = align_files(write_features(tmp_path / "a.npy", x=X), write_features(tmp_path / "b.npz", y=Y))
    assert {name: result[name] for name in METRICS} == {name: METRICS[name](X, Y) for name in METRICS}
    assert result["null_95"] < result["mutual_knn_low"] < result["mutual_knn"] < result["mutual_knn_high"]
    assert result["null_mean"] == pytest.approx(result["chance"], abs=0.005)
    assert (result["samples"], result["episodes"], result["p_value"]) == (120, None, 1 / 201)
    assert json.loads(json.dumps(result)) == result


def test_align_scores_csv_like_npy(tmp_path):
    np.savetxt(tmp_path / "a.csv", X, delimiter=",")
    a, b = write_features(tmp_path / "a.npy", x=X.astype(float)), write_features(tmp_path / "b.npy", y=Y)
    assert get_scores(align_files(str(tmp_path / "a.csv"), b)) == get_scores(align_files(a, b))


def test_align_joins_by_id_in_order_of_file_with_episodes(tmp_path):
    order = np.random.default_rng(2).permutation(120)
    a = write_features(tmp_path / "a.parquet", id=IDS, episode=EPISODES, x=X)
    ordered = write_features(tmp_path / "b.npy", y=Y)
    shuffled = write_features(tmp_path / "b.parquet", id=IDS[order], y=Y[order])
    result = get_scores(align_files(a, shuffled, k=5))
    assert (
        result == get_scores(align_files(a, ordered, k=5)) != get_scores(align_files(a, ordered, k=5, seed=1))
    )
    assert get_scores(align_files(shuffled, a)) == get_scores(align_files(ordered, a))
    assert (result["episodes"], result["mutual_knn"]) == (12, pytest.approx(reference.mutual_knn(X, Y, 5)))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"y": Y[1:]}, "120 rows, but .* has 119"),
        ({"y": Y[1:], "id": IDS[1:]}, "'sample-0', are only in .*a.parquet"),
        ({"y": Y, "episode": EPISODES[::-1]}, "disagree"),
    ],
)
def test_align_rejects_different_samples(tmp_path, arrays, message):
    a = write_features(tmp_path / "a.parquet", id=IDS, episode=EPISODES, x=X)
    with pytest.raises(InputError, match=message):
        align_files(a, write_features(tmp_path / "b.parquet", **arrays))


def test_align_rejects_differently_ordered_row_indices(tmp_path):
    TABLE.to_csv(tmp_path / "a.csv")
    TABLE.sample(frac=1, random_state=0).to_csv(tmp_path / "b.csv")
    with pytest.raises(InputError, match="different orders"):
        align_files(str(tmp_path / "a.csv"), str(tmp_path / "b.csv"))


def test_align_removes_duplicate_samples(tmp_path):
    rows = np.r_[np.arange(120), np.zeros(30, int)]
    a, b = write_features(tmp_path / "a.npy", x=X[rows]), write_features(tmp_path / "b.npy", y=Y[rows])
    result = align_files(a, b)
    assert (result["duplicates_removed"], result["mutual_knn"]) == (
        30,
        pytest.approx(reference.mutual_knn(X, Y)),
    )
    assert align_files(a, b, keep_duplicates=True)["samples"] == 150


@pytest.fixture
def layered_files(tmp_path):
    """Two of platonic-rep's files, with 3 and 4 layers, and their features in float32."""
    generator = torch.Generator().manual_seed(0)
    state = torch.randn(80, 1, 8, generator=generator)
    paths, arrays = [], []
    for layer_count in (3, 4):
        noise = torch.randn(80, layer_count, 32, generator=generator)
        features = (state @ torch.randn(8, 32, generator=generator) + noise).bfloat16()
        torch.save({"feats": features, "num_params": 1000}, path := tmp_path / f"{layer_count}.pt")
        paths.append(str(path))
        arrays.append(features.float().numpy())
    return paths, arrays


def test_layer_axis_gives_layer_matrix_and_its_maximum(layered_files, run_command):
    paths, (a, b) = layered_files
    expected = np.array([[reference.mutual_knn(a[:, i], b[:, j]) for j in range(4)] for i in range(3)])
    result = json.loads(run_command("align", *paths, "--json")[1])
    assert_allclose(result["layer_matrix"], expected)
    assert result["mutual_knn"] == pytest.approx(expected.max())
    assert result["cka"] == pytest.approx(
        reference.cka(a[:, result["a_layer"]], b[:, result["b_layer"]]), abs=1e-4
    )


def test_null_of_layer_maximum_exceeds_null_of_one_pair(layered_files):
    paths, _ = layered_files
    assert align_files(*paths)["null_mean"] > align_files(*paths, layer_a=0, layer_b=0)["null_mean"] + 0.005


@pytest.mark.parametrize(
    ("options", "reduce"),
    [
        (["--pool", "mean"], lambda x: x.mean(axis=1)),
        (["--pool", "max"], lambda x: x.max(axis=1)),
        (["--pool", "flatten"], lambda x: x.reshape(80, -1)),
        (["--layer-a", "-1", "--layer-b", "3"], lambda x: x[:, -1]),
    ],
)
def test_options_reduce_layer_axis(layered_files, run_command, options, reduce):
    paths, arrays = layered_files
    result = json.loads(run_command("align", *paths, "--json", *options)[1])
    assert result["mutual_knn"] == pytest.approx(reference.mutual_knn(*map(reduce, arrays)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pool": "mean"}, "requires a .*layers"),
        ({"pool": "sum"}, "expected one of"),
        ({"layer_b": 0}, "no layer 0"),
    ],
)
def test_inapplicable_option_raises_input_error(tmp_path, options, message):
    path = write_features(tmp_path / "x.npy", x=X)
    with pytest.raises(InputError, match=message):
        align_files(path, path, **options)
