import pytest

from rayprh.config import PRESETS, ModelSpec, PlannerSpec, load_sweep
from rayprh.errors import InputError
from rayprh.study import Study

BASE_YAML = """\
name: mine
worlds:
  wall: {episodes: 40}
encoders: [resnet18]
train:
  learning_rate: 0.0005
  epochs: 10
plan:
  planner: fast
"""
FILE_VARIANTS = {
    "windows line ends": BASE_YAML.replace("\n", "\r\n").encode(),
    "byte-order mark": BASE_YAML.encode("utf-8-sig"),
    "utf-16": BASE_YAML.encode("utf-16"),
    "exponent": BASE_YAML.replace("0.0005", "5e-4").encode(),
    "leading zero": BASE_YAML.replace("10", "010").encode(),
    "quoted numbers": BASE_YAML.replace("10", "'10'").encode(),
    "letter case": BASE_YAML.replace("wall", "Wall")
    .replace("resnet", "ResNet")
    .replace("fast", "FAST")
    .encode(),
    "empty lines": BASE_YAML.replace("\n", "  \n\n").encode(),
    "no brackets": BASE_YAML.replace("[resnet18]", "resnet18").encode(),
}


def compute_keys(directory, content):
    (directory / "sweep.yaml").write_bytes(content)
    return [job.key for job in Study.open(directory / "sweep.yaml", storage=directory).jobs]


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variant_gives_the_same_keys(variant, tmp_path):
    assert compute_keys(tmp_path, FILE_VARIANTS[variant]) == compute_keys(tmp_path, BASE_YAML.encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (BASE_YAML + "encoders: [mae]\n", "line 10: duplicate key 'encoders'"),
        (BASE_YAML.replace("  epochs: 10", "  epochs: 10\n  epochs: 3"), "line 8: duplicate key 'epochs'"),
        (BASE_YAML.replace("  epochs", "\tepochs"), "line 7"),
        (BASE_YAML.replace("0.0005", "0,0005"), "train.learning_rate: .*got '0,0005'"),
        (
            BASE_YAML.replace("mine", "!!python/object/apply:os.getcwd []"),
            "line 1: could not determine a constructor",
        ),
        ("", "key: value"),
        ("name: caf\xe9", "not UTF-8"),
    ],
)
def test_malformed_file_raises_with_its_cause(content, message, tmp_path):
    (tmp_path / "s.yaml").write_bytes(content.encode("latin-1"))
    with pytest.raises(InputError, match=message):
        load_sweep(tmp_path / "s.yaml")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.epocs=3", "train: unknown key 'epocs'; did you mean 'epochs'"),
        ("worlds.wall.episode=3", "worlds.wall: unknown key 'episode'"),
        ("encoders=[dinov2-s, sigclip]", "unknown encoder 'sigclip'; did you mean 'siglip'"),
        ("worlds=[wal]", "unknown environment 'wal'; did you mean 'wall'"),
        ("stitch.depths=[6]", "split depth of dinov2-s -> siglip: 6 is out of range; it must be from 1 to 5"),
        ("stitch.depths=[0]", "0 is out of range"),
        ("stitch.pairs=[{front: dinov2-s, back: resnet18}]", r"token counts differ \(16 and 1\)"),
        ("stitch.pairs=[{front: dinov2-s, back: mae}]", "invalid stitch.pairs='mae'"),
        ("encoders=[siglip, SigLIP]", "'siglip' twice"),
        ("train.learning_rate=.nan", "finite"),
        ("train.epochs=0", "train.epochs"),
        ("train.epochs=true", "epochs cannot be true"),
        ("plan.planner.elites=60", "cannot exceed candidates"),
        ("worlds.wall.frame_stride=2", "must divide frameskip"),
        ("worlds.wall.episodes=4", "must be less than the 9 held-out samples"),
        ("worlds.wall={episodes: 1000000, steps: 10000}", "the limit is"),
        ("worlds.wall.data=absent", "no dataset 'absent' has been imported"),
        ("worlds.mine.simulator=absent.py:World", "cannot read absent.py"),
        ("encoders=./absent", "not a directory with"),
        ("train.epochs", "KEY=VALUE"),
    ],
)
def test_invalid_setting_raises_a_short_error_that_names_it(override, message, tmp_path):
    with pytest.raises(InputError, match=message) as error:
        Study.open("demo", [override], tmp_path)
    assert len(str(error.value)) < 250 and not list(tmp_path.iterdir())


def test_paper_preset_has_the_published_settings():
    paper = load_sweep("paper")
    assert (paper.model, paper.plan.planner) == (ModelSpec(), PlannerSpec())
    assert (paper.features.grid_size, paper.plan.tasks, len(paper.worlds), len(paper.encoders)) == (
        14,
        50,
        5,
        8,
    )


def test_overrides_merge_with_the_preset():
    sweep = load_sweep("demo", ["plan.planner.candidates=80", "worlds.wall.steps=30", "name=010"])
    assert sweep.plan.planner == PlannerSpec(name="screened", candidates=80)
    assert (sweep.worlds["wall"].steps, sweep.worlds["wall"].frame_stride, sweep.name) == (30, 5, "010")


def test_selecting_envs_or_encoders_drops_references_to_the_others():
    sweep = load_sweep("laptop", ["worlds=PointMaze", "encoders=[siglip, mae]"])
    assert sweep.worlds == {"pointmaze": load_sweep("laptop").worlds["pointmaze"]}
    assert sweep.anchor == "siglip"
    assert [pair[:2] for pair in sweep.get_stitch_pairs("pointmaze")] == [
        ("siglip", "mae"),
        ("mae", "siglip"),
    ]


def test_every_name_has_a_distinct_safe_slug():
    slugs = [
        load_sweep("smoke", [f"name={name}"]).slug
        for name in ("../up", "/up", "..", "store", "<b>", "a b", "a-b")
    ]
    assert len(set(slugs)) == len(slugs) and slugs[-1] == "a-b"
    assert not any("/" in slug or slug.startswith(".") or slug == "store" for slug in slugs)


def test_deselecting_all_later_encoders_drops_later_epochs():
    assert load_sweep("paper", ["encoders=dinov2-g"]).train.later_epochs == ()
    assert load_sweep("paper", ["encoders=[dinov2-g, mae]"]).train.later_encoders == ("mae",)
    assert load_sweep("paper", ["encoders=dinov2-g", "train.later_epochs=20"]).train.later_epochs == (20,)


def test_alias_expansion_is_rejected_before_construction(tmp_path):
    value = "&a0 [x,x,x,x,x,x,x,x,x]"
    for level in range(1, 10):
        value = f"&a{level} [{value}" + f", *a{level - 1}" * 8 + "]"
    (tmp_path / "sweep.yaml").write_text(f"extends: smoke\nseeds: {value}\n")
    with pytest.raises(InputError, match="aliases expand to more than"):
        load_sweep(tmp_path / "sweep.yaml")


@pytest.mark.parametrize("preset", PRESETS)
def test_config_command_prints_a_file_that_loads_as_the_same_sweep(preset, tmp_path, run_command):
    (tmp_path / "resolved.yaml").write_text(run_command("config", preset, "--set", "name=1e3")[1])
    assert load_sweep(tmp_path / "resolved.yaml") == load_sweep(preset, ["name=1e3"])
