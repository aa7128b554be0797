"""The HTML page and the files of a complete report."""

import os
import random
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import pandas as pd
import pytest
from analysis.synthetic_run import SyntheticRun, create_sweep

from rayprh.config import load_sweep
from rayprh.errors import InputError
from rayprh.report import build_report
from rayprh.report.cell_merging import format_cell_labels
from rayprh.report.formatting import escape_latex, serialize_csv

pytestmark = pytest.mark.integration  # Rendering a complete report takes several seconds.

# Names with characters that HTML, LaTeX, Matplotlib and spreadsheets would interpret.
SWEEP_NAME = "</title><script>console.error('ran')</script>"
ENV_NAME = r"=1+1 $\nocommand{$ <b> 壁"
MODEL_NAME = r"_<img src=x> $\nocommand$ & 100%.py:Net"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.sources, self.links, self.ids, self.text = set(), [], [], [], ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        for name, values in (("src", self.sources), ("href", self.links), ("id", self.ids)):
            values += [value for key, value in attributes if key == name]

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    """A report with every item."""
    encoders = ["dinov2-s", "siglip", MODEL_NAME]
    sweep = create_sweep(
        name=SWEEP_NAME, worlds={ENV_NAME: {"simulator": "wall"}}, encoders=encoders, plan={"tasks": 12}
    )
    run = SyntheticRun(sweep).add_all_tables(sample_count=30, episode_count=10)
    return build_report(run.write(tmp_path_factory.mktemp("report"))).parent


@pytest.fixture(scope="module")
def page(run_directory):
    return Page(run_directory / "report.html")


def test_page_opens_with_the_summary_main_table_and_figure(page):
    assert page.ids[:5] == ["section-summary", "table1", "figure3_anchored", "section-verdicts", "claims"]


def test_summary_states_the_mean_dynamics_alignment(page, run_directory):
    expected = pd.read_csv(run_directory / "tables" / "dynamics_alignment.csv")["trained"].mean()
    assert f"averages {expected:.3f} between a model and the anchor" in page.text


def test_cell_label_shows_a_named_mapping_without_json():
    cell_axes = [{"plan.planner": "cem"}, {"plan.planner": '{"name": "fast", "iterations": 3, "elites": 2}'}]
    assert format_cell_labels(cell_axes) == ["planner=cem", "planner=fast (iterations=3; elites=2)"]


def test_one_seed_shows_estimates_without_verdicts(page):
    claims_text = page.text.partition("The paper's claims")[2].partition("Rules, and verdicts")[0]
    assert "increase of ViTs: 0." in claims_text and "inconclusive" not in claims_text
    assert "This run decides none of the paper's claims. A verdict needs 3 training seeds." in page.text


def test_terms_are_defined_once(run_directory):
    terms = re.findall("<dt>(.*?)</dt>", (run_directory / "report.html").read_text())
    assert len(terms) == len(set(terms)) and {"m-kNN", "Anchor", "Retention", "Dynamics alignment"} <= set(
        terms
    )


def test_page_links_to_every_file(page, run_directory):
    files = {str(path.relative_to(run_directory)) for path in run_directory.glob("[ft]*/*")}
    assert {link for link in page.links if not link.startswith(("#", "data:", "https:"))} == files
    assert {f"figures/figure{number}" for number in (3, 4, 5, 6, 8, 9, 10)} <= {
        name.partition("_")[0] for name in files
    }


def test_page_embeds_every_image(page):
    assert {source.partition(";")[0] for source in page.sources} == {"data:image/png", "data:image/webp"}
    assert {"decoded_rollouts", "rollout_error", "probes", "interchange"} <= set(page.ids)


def test_names_are_escaped_in_html(page):
    assert "script" not in page.tags and all(name in page.text for name in (SWEEP_NAME, ENV_NAME, MODEL_NAME))


def test_names_are_escaped_in_every_csv_file(run_directory):
    assert set(pd.read_csv(run_directory / "tables" / "planning.csv")["env"]) == {f"'{ENV_NAME}"}
    for path in run_directory.glob("*/*.csv"):
        values = pd.read_csv(path).select_dtypes(exclude="number").to_numpy().ravel()
        assert not [value for value in values if str(value).startswith(("=", "+", "-", "@"))], path


def test_serialize_csv_escapes_only_text():
    frame = pd.DataFrame({"name": ["-2+3", " @A1", "a\nb"], "value": [-0.5, None, 2]})
    assert serialize_csv(frame) == b"name,value\n'-2+3,-0.5\n' @A1,\na b,2\n"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"[a] ^ \b{#}", r"{}[a] \textasciicircum{} \textbackslash{}b\{\#\}"),
        ("-0.5 [-1, 2] dinov2-s(1-3)", "$-$0.5 [$-$1, 2] dinov2-s(1-3)"),
        ("é壁", "éU+58C1"),
    ],
)
def test_escape_latex(text, expected):
    assert escape_latex(text) == expected


def test_latex_tables_have_labels_and_no_table_numbers(run_directory):
    sources = {path.stem: path.read_text() for path in run_directory.glob("tables/*.tex")}
    assert {"table1", "table2"} <= sources.keys()
    for name, source in sources.items():
        assert rf"\label{{tab:{name}}}" in source and not re.search(r"(Table|Figure) \d", source)


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_tables_compile(run_directory, tmp_path):
    if not subprocess.run(["kpsewhich", "adjustbox.sty"], capture_output=True).stdout:
        pytest.skip("needs the LaTeX package adjustbox")
    tables = "".join(
        f"{path.read_text()}\\clearpage\n" for path in sorted(run_directory.glob("tables/*.tex"))
    )
    preamble = r"\documentclass{article}\usepackage{booktabs,adjustbox}\begin{document}"
    (tmp_path / "main.tex").write_text(f"{preamble}\n{tables}\\end{{document}}")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "main.tex"]
    result = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, errors="replace", timeout=120
    )
    assert result.returncode == 0, result.stdout[-2000:]


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_page_opens_offline_without_console_messages(run_directory, tmp_path):
    def collect_console_messages(path):
        flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
        flags += ["--disable-background-networking", "--disable-component-update", "--enable-logging=stderr"]
        flags += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / path.stem}"]
        flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        result = subprocess.run(
            ["chromium", *flags, "--dump-dom", path.as_uri()], capture_output=True, text=True, timeout=120
        )
        assert "Settings and provenance" in result.stdout
        return [line for line in result.stderr.splitlines() if ":CONSOLE" in line]

    assert collect_console_messages(run_directory / "report.html") == []
    html = (run_directory / "report.html").read_text()
    (broken_path := tmp_path / "broken.html").write_text(
        html.replace("</body>", '<img src="missing.png"></body>')
    )
    assert collect_console_messages(broken_path)


@pytest.fixture(scope="module")
def failed_directory(run_directory, tmp_path_factory):
    """The complete report, rebuilt for a run whose only training job failed."""
    directory = shutil.copytree(run_directory, tmp_path_factory.mktemp("failed") / "run")
    (directory / "figures" / "user.png").write_bytes(b"user")
    run = SyntheticRun(create_sweep(worlds={"logs": {"data": "logs"}}, encoders=["mae"], align={}, stitch={}))
    run.record["holes"] = [
        {"stage": "train", "label": "logs/mae/seed0", "status": "failed", "cause": "loss is nan"}
    ]
    return build_report(run.write(directory)).parent


def test_rebuild_removes_only_generated_files(failed_directory):
    assert [path.name for path in (failed_directory / "figures").iterdir()] == ["user.png"]
    assert not list(failed_directory.glob("tables/table2.*"))


def test_failed_job_is_shown_with_its_cause(failed_directory):
    text = Page(failed_directory / "report.html").text
    assert "This run is incomplete" in text and "loss is nan" in text


def test_sections_without_data_are_omitted(failed_directory):
    ids = Page(failed_directory / "report.html").ids
    assert [name for name in ids if name.startswith("section-")] == ["section-summary", "section-provenance"]


def test_planning_table_without_a_simulator_has_a_header(failed_directory):
    assert (failed_directory / "tables" / "planning.csv").read_text().startswith("env,model,success_rate,")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_report_builds_with_any_rows_missing(tmp_path, seed):
    run = SyntheticRun(create_sweep(worlds={"wall": {}, "rope": {}}, seeds=[0, 1])).add_all_tables(
        episode_count=10
    )
    rng = random.Random(seed)
    for name, rows in run.tables.items():
        fraction = rng.choice([0, 0.05, 0.5, 1])
        run.tables[name] = [row for row in rows if rng.random() < fraction]
    build_report(run.write(tmp_path))
    assert len(pd.read_csv(tmp_path / "tables" / "planning.csv")) == 12


def test_missing_run_record_is_named(tmp_path):
    with pytest.raises(InputError, match=r"run\.json"):
        build_report(tmp_path)


def test_corrupt_table_is_named(tmp_path):
    (SyntheticRun(create_sweep()).write(tmp_path) / "data" / "episodes.parquet").write_text("truncated")
    with pytest.raises(InputError, match=r"episodes\.parquet"):
        build_report(tmp_path)


def test_build_imports_neither_torch_nor_ray(tmp_path):
    code = "import sys, rayprh.report; rayprh.report.build_report(sys.argv[1]); print(*sys.modules)"
    directory = SyntheticRun(create_sweep(stitch={})).add_training().write(tmp_path)
    modules = set(subprocess.check_output([sys.executable, "-c", code, directory], text=True).split())
    assert "matplotlib" in modules and not {"torch", "ray", "rayprh.study", "rayprh.stages"} & modules


@pytest.mark.slow
def test_paper_preset_has_every_published_stitch(tmp_path):
    run = SyntheticRun(load_sweep("paper")).add_all_tables(sample_count=1000, episode_count=20)
    build_report(run.write(tmp_path))
    assert pd.read_csv(tmp_path / "tables" / "table2.csv")["paper"].notna().sum() == 2 * 8
