"""Whether difficult objects count in AP, by annotation format and rule."""

import json

import pytest
from miniatures import format_voc_xml, write_miniature, write_test_file
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from tiny import write_study

import fsodbench


def write_detection(directory, image_id, category_id):
    row = {"image_id": image_id, "category_id": category_id, "bbox": [0, 0, 40, 40], "score": 0.9}
    return write_test_file(directory / "detections.json", json.dumps([row]))


def test_a_coco_files_difficult_key_counts_under_voc_rules_only(tmp_path):
    annotations = [
        {"id": n + 1, "image_id": 1, "category_id": 1, "bbox": [50 * n, 0, 40, 40], "difficult": n}
        | {"area": 1600, "iscrowd": 0}
        for n in (0, 1)
    ]
    document = {"info": {}, "images": [{"id": 1}], "categories": [{"id": 1, "name": "cat"}]}
    truth = write_test_file(tmp_path / "truth.json", json.dumps(document | {"annotations": annotations}))
    detections = write_detection(tmp_path, 1, 1)
    reference = COCOeval(coco := COCO(truth), coco.loadRes(str(detections)), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()
    result = fsodbench.score(truth, detections, cross_check=True)
    assert result["ap"] == pytest.approx(reference.stats[0]) == 51 / 101
    assert result["cross_check"]["max_difference"] < 1e-9
    assert fsodbench.score(truth, detections, rule="voc07")["ap"] == 1
    table = fsodbench.rescore_files(truth, detections).query("size == 'all' and metric == 'ap'")
    values = table.set_index("convention").value
    assert (values["as scored"], values["rule: voc07"]) == pytest.approx((51 / 101, 1))


@pytest.mark.parametrize("rule", ["coco", "voc07"])
def test_voc_xml_flags_apply_under_every_rule(tmp_path, rule):
    write_test_file(tmp_path / "truth/a.xml", format_voc_xml([("cat", (0, 0, 40, 40))]))
    write_test_file(
        tmp_path / "truth/b.xml", format_voc_xml([("cat", (0, 0, 40, 40))], extra="<difficult>1</difficult>")
    )
    result = fsodbench.score(tmp_path / "truth", write_detection(tmp_path, "a", "cat"), rule=rule)
    assert (result["ap"], result["objects"]) == (1, 1)


@pytest.mark.parametrize("rule", ["coco", "voc07"])
@pytest.mark.parametrize(
    ("directory", "class_name", "object_count"),
    [
        ("labelTxt", "ship", 1),
        ("DOTA-v1.5/labelTxt-v1.0", "ship", 1),
        ("labelTxt-v1.5", "ship", 2),
        ("DOTA-v1.5_val_hbb", "ship", 2),
        ("labelTxt", "container-crane", 2),
    ],
)
def test_dota_counts_difficult_objects_from_version_1_5(tmp_path, rule, directory, class_name, object_count):
    rows = f"0 0 40 0 40 40 0 40 {class_name} 0\n50 0 90 0 90 40 50 40 {class_name} 1\n"
    truth = write_test_file(tmp_path / directory / "P1.txt", rows).parent
    result = fsodbench.score(truth, write_detection(tmp_path, "P1", class_name), rule=rule)
    assert result["objects"] == object_count
    assert result["ap50"] == pytest.approx(
        1 if object_count == 1 else {"coco": 51 / 101, "voc07": 6 / 11}[rule]
    )


def test_dota_study_scores_difficult_objects_and_excludes_them_from_shots(tmp_path):
    dataset = write_miniature("dota", tmp_path / "dota")
    for path in dataset.glob("*/labelTxt-v1.5/*.txt"):
        path.write_bytes(path.read_bytes() + b"\n0 0 9 0 9 9 0 9 ship 1\n")
    study = write_study(tmp_path / "study.toml", dataset={"name": "dota", "splits": ["1"]}, shots=[1])
    split = fsodbench.plan_study(study, dataset).data.splits["1"]
    assert (split.test.objects.area_px == 81).any() and not split.test.objects.difficult.any()
    assert (
        split.train.objects.difficult.any()
        and not split.train.objects.difficult[split.select_shot_rows(1, 0)].any()
    )
