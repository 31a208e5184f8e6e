"""`run papers` locates each dataset under one directory, and lists the studies that cannot run."""

import json

import pytest
from miniatures import write_miniature
from tiny import write_study

from fsodbench.bench.papers import locate_paper_studies

ROOTS = {"voc": "a/VOCdevkit", "coco": "more/b", "dota": "c", "dior": "more/d"}


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    """No directory is named after its dataset, and all four datasets share one parent."""
    directory = tmp_path_factory.mktemp("all")
    for name, root in ROOTS.items():
        write_miniature(name, directory / root.removesuffix("/VOCdevkit"), objects_per_class=2)
    return directory


def locate_datasets(directory):
    return {
        location.dataset: location.directory
        for location in locate_paper_studies(directory)
        if location.directory
    }


def test_each_shipped_study_locates_its_dataset(datasets):
    assert all(
        location.directory == datasets / ROOTS[location.dataset]
        for location in locate_paper_studies(datasets)
    )
    for name, root in ROOTS.items():
        assert locate_datasets(datasets / root) == {name: datasets / root}
    assert locate_datasets(datasets / "a") == {"voc": datasets / ROOTS["voc"]}


def test_two_copies_of_a_dataset_are_ambiguous(tmp_path):
    for name in ("voc-full", "voc-subset"):
        write_miniature("voc", tmp_path / name, objects_per_class=2)
    assert not locate_datasets(tmp_path)
    assert all(
        "both hold it" in location.note
        for location in locate_paper_studies(tmp_path)
        if location.dataset == "voc"
    )


def test_run_papers_skips_and_lists_studies_that_cannot_run(
    datasets, tmp_path, run_cli, skip_profiling, monkeypatch
):
    def write_shipped_study(name, dataset, **keys):
        dataset = {"name": dataset, "splits": ["1"]}
        write_study(tmp_path / "bench" / f"{name}.toml", dataset=dataset, recipe="paper", **keys)

    write_shipped_study("first", "voc", paper_table="fpd:1", shots=[1])
    write_shipped_study("second", "coco", paper_table="fpd:2")
    write_shipped_study("unrelated", "voc")
    monkeypatch.setattr(
        "fsodbench.bench.config.shipped_studies._get_studies_directory", lambda: tmp_path / "bench"
    )
    arguments = ["papers", "--recipe", "tiny", "--workers", 1, "--data"]

    status, out, _ = run_cli("run", *arguments, datasets / "a")
    assert status == 0 and "coco: not found" in out
    assert [path.parent.name for path in tmp_path.glob("runs/*/scores.csv")] == ["first-tiny"]
    planned = json.loads(run_cli("plan", *arguments, datasets / "a", "--json")[1])
    assert [(row["data_checked"], row["jobs"]["score"]["to_do"]) for row in planned] == [
        (True, 0),
        (False, 1),
    ]

    write_shipped_study("third", "voc", paper_table="fpd:3", shots=[99])
    status, out, _ = run_cli("run", *arguments, datasets / "a", "--json")
    report = json.loads(out)
    assert status == 1 and report["studies"]["first"]["jobs_run"] == 0
    assert "99 shots were requested" in report["not_run"]["third"]
    status, _, error = run_cli("run", *arguments, tmp_path / "bench")
    assert status == 2 and "None of the papers' studies can run" in error
