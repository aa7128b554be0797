"""A rebuild removes or overwrites only files that rayprh wrote."""

import json

import pytest
from analysis.synthetic_run import SyntheticRun, create_sweep

from rayprh.report import build_report
from rayprh.store import generated_files
from rayprh.store.generated_files import replace_generated_files


def replace_files(directory, **contents):
    replace_generated_files(
        directory, {f"{name}.csv": data for name, data in contents.items()}, "manifest.json"
    )


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("*.csv")}


def test_generated_files_are_replaced_and_removed(tmp_path):
    replace_files(tmp_path, a=b"1", b=b"1")
    replace_files(tmp_path, a=b"2")
    assert read_files(tmp_path) == {"a.csv": b"2"}


def test_modified_and_user_created_files_are_renamed(tmp_path):
    replace_files(tmp_path, a=b"1", b=b"1")
    for name in "abc":
        (tmp_path / f"{name}.csv").write_bytes(b"user")
    replace_files(tmp_path, a=b"2", c=b"2")
    expected = {"a.csv": b"2", "c.csv": b"2"} | {f"{name}.user-1.csv": b"user" for name in "abc"}
    assert read_files(tmp_path) == expected


def test_files_of_an_interrupted_call_count_as_generated(tmp_path, monkeypatch):
    write_atomically = generated_files.write_atomically

    def fail_on_second_file(path, data):
        if path.name == "b.csv":
            raise KeyboardInterrupt
        write_atomically(path, data)

    replace_files(tmp_path, a=b"1", b=b"1")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(generated_files, "write_atomically", fail_on_second_file)
        replace_files(tmp_path, a=b"2", b=b"2")
    replace_files(tmp_path, a=b"3")
    assert read_files(tmp_path) == {"a.csv": b"3"}


def test_manifest_entry_outside_the_directory_is_ignored(tmp_path):
    replace_files(tmp_path, outside=b"1")
    (directory := tmp_path / "run").mkdir()
    digests = json.loads((tmp_path / "manifest.json").read_text())["outside.csv"]
    (directory / "manifest.json").write_text(json.dumps({"../outside.csv": digests}))
    replace_files(directory)
    assert read_files(tmp_path) == {"outside.csv": b"1"}


def test_report_without_a_manifest_owns_only_the_files_that_its_page_links(tmp_path):
    SyntheticRun(create_sweep(stitch={})).write(tmp_path)
    (tables := tmp_path / "tables").mkdir()
    for name in ("table2", "stitch_controls"):
        (tables / f"{name}.csv").write_text("earlier")
    (tmp_path / "report.html").write_text(
        '<title>run: rayprh report</title><a href="tables/table2.csv">csv</a>'
    )
    build_report(tmp_path)
    assert not (tables / "table2.csv").exists() and (tables / "stitch_controls.csv").read_text() == "earlier"
    assert not list(tmp_path.rglob("*.user-*"))
