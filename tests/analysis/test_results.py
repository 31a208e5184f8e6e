import json
from dataclasses import replace

import numpy as np
import pyarrow.parquet as pq
import pytest
from detection_cases import CLASSES, GROUPS, PROTOCOL, make_results, sample_detections
from scipy import stats

import fsodbench
from fsodbench.analysis.metrics.scores import score_run
from fsodbench.analysis.storage.results import Results, Run, find_results
from fsodbench.analysis.summary import summarise
from fsodbench.errors import UserError
from fsodbench.types import Detections


@pytest.fixture
def results(tmp_path):
    return make_results(
        tmp_path / "runs" / "toy", {"a": 0.8, "b": 0.5}, shots=(10, "all", 0, 2), seeds=(0, 1)
    )


def test_the_tables_have_the_documented_columns_and_order(results):
    header = "method,dataset,split,shots,seed,base_seed,group,size,metric,value,objects,source"
    assert (results.directory / "scores.csv").read_text().splitlines()[0] == header
    assert [run.shots for run in results.list_runs()][:8] == [0, 0, 2, 2, 10, 10, "all", "all"]
    assert tuple(results.read_table("class_scores")["class"].unique()) == CLASSES
    assert results.info.protocol == PROTOCOL
    assert results.info.splits == {"1": GROUPS}


def test_table_bytes_are_independent_of_run_order(results, tmp_path):
    other = Results(tmp_path / "other")
    other.write_info(results.info)
    for run in [*reversed(results.list_runs()), results.list_runs()[0]]:
        other.add_runs(
            [(run, score_run(results.read_truth("1"), results.read_detections(run), PROTOCOL, GROUPS))]
        )
    for name in ("scores.csv", "class_scores.csv", "errors.csv"):
        assert (other.directory / name).read_bytes() == (results.directory / name).read_bytes()


def test_seed_without_detections_contributes_zero_to_the_mean(results):
    run = Run("a", "1", 10, 2, 0)
    results.write_detections(run, Detections.of())
    results.add_runs(
        [(run, score_run(results.read_truth("1"), results.read_detections(run), PROTOCOL, GROUPS))]
    )
    cell = "method == 'a' and shots == 10 and group == 'novel' and size == 'all' and metric == 'ap50'"
    values = results.read_table("scores").query(cell)["value"]
    row = summarise(results.read_table("scores")).query(cell).iloc[0]
    assert (values.iloc[-1], row["seeds"]) == (0, 3)
    assert row["mean"] == pytest.approx(values.sum() / 3)
    # This interval exceeds [0, 1] at both ends and is clipped. A narrower one is not.
    assert (row["low"], row["high"]) == (0, 1)
    low_variance_scores = results.read_table("scores").query(cell).assign(value=0.4 + values / 10)
    expected = stats.ttest_1samp(low_variance_scores["value"], 0).confidence_interval()
    assert summarise(low_variance_scores).iloc[0][["low", "high"]].tolist() == pytest.approx(list(expected))


def test_one_seed_gives_no_interval(results):
    summary = summarise(results.read_table("scores").query("seed == 0"))
    assert summary["low"].isna().all()
    assert summary["mean"].notna().all()


def test_method_name_cannot_escape_the_detections_directory(results):
    paths = {
        results.get_detections_path(Run(name, "1", 1, 0, 0)) for name in ("../../x", "a/b", "a-b", "A-b")
    }
    assert len({path.name.lower() for path in paths}) == 4
    assert {path.parent for path in paths} == {results.directory / "detections"}


def test_detections_round_trip_and_checksum_detects_corruption(results):
    run, detections = (
        results.list_runs()[0],
        sample_detections(np.random.default_rng(5), results.read_truth("1")),
    )
    results.write_detections(run, detections)
    np.testing.assert_equal(vars(results.read_detections(run)), vars(detections))
    data = bytearray(results.get_detections_path(run).read_bytes())
    data[len(data) // 3] ^= 0xFF
    results.get_detections_path(run).write_bytes(data)
    with pytest.raises(UserError, match="corrupt"):
        results.read_detections(run)


def test_directory_with_scores_rejects_another_protocol(results):
    with pytest.raises(UserError, match="`rule`"):
        results.write_info(replace(results.info, protocol=replace(PROTOCOL, rule="coco")))


@pytest.mark.parametrize("pretraining", ["vit and vit and resnet", "vit and resnet"])
def test_version_1_pretraining_is_migrated_to_per_method_values(results, pretraining):
    path = results.directory / "study.json"
    stored = json.loads(path.read_bytes()) | {"methods": ["ffa", "proto_rcnn"]}
    del stored["pretraining"], stored["repeats"]
    stored["protocol"]["pretraining"] = pretraining
    path.write_text(json.dumps(stored))
    assert results.info.protocol.pretraining == results.info.get_pretraining("ffa") == "vit"
    assert results.info.get_pretraining("proto_rcnn") == "vit and resnet"


def test_studies_resolve_by_name_and_are_summarised_separately(results, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_results(tmp_path / "reports" / "kept", {"a": 0.3}, shots=(10,), seeds=(0,), rule="coco")
    assert find_results("bench/toy.toml").directory.resolve() == results.directory
    summary = summarise(fsodbench.load_results()).query("method == 'a' and shots == 10")
    assert set(zip(summary.study, summary.rule, summary.seeds, strict=True)) == {
        ("kept", "coco", 1),
        ("toy", "voc07", 2),
    }
    with pytest.raises(UserError, match="did you mean 'kept'"):
        find_results("kpt")


def test_truth_round_trips_aliases_and_loads_without_their_keys(results):
    aliases = {"image_id_aliases": {70: 1, "70": 2}, "category_id_aliases": {9: 1}}
    results.write_truth("1", replace(results.read_truth("1"), **aliases))
    assert {name: getattr(results.read_truth("1"), name) for name in aliases} == aliases

    table = pq.read_table(path := results.get_truth_path("1"))
    header = json.loads(table.schema.metadata[b"fsodbench"])
    version_1_header = {key: header[key] for key in ("format_version", "classes", "category_ids", "images")}
    pq.write_table(table.replace_schema_metadata({"fsodbench": json.dumps(version_1_header)}), path)
    truth = results.read_truth("1")
    assert truth.image_id_aliases == truth.category_id_aliases == truth.converted_orientations == {}
    assert len(truth.objects) == len(table)
