"""Run by MMDetection's interpreter: `python mmdet_reference.py DIRECTORY IMAGE`.

Writes small models with random weights into DIRECTORY, and `expected.json` with what MMDetection's tools
give for each: its detections on IMAGE, and mmengine's counts of parameters and MACs.
"""

import json
import os
import sys
from pathlib import Path

import mmdet
import torch
from mmdet.apis import inference_detector, init_detector
from mmdet.registry import MODELS
from mmdet.utils import register_all_modules
from mmengine import Config, MessageHub
from mmengine.analysis import FlopAnalyzer, parameter_count
from mmengine.runner.checkpoint import get_state_dict, save_checkpoint

CLASSES = ("bird", "cat", "dog")
FASTER_RCNN = (
    "faster_rcnn/faster-rcnn_r50_fpn_1x_coco.py",
    "roi_head=dict(bbox_head=dict(num_classes=3, fc_out_channels=16)),"
    "test_cfg=dict(rpn=dict(max_per_img=20), rcnn=dict(score_thr=0.0, max_per_img=10))",
)
FCOS = (
    "fcos/fcos_r50-caffe_fpn_gn-head_1x_coco.py",
    "bbox_head=dict(num_classes=3, stacked_convs=1), test_cfg=dict(score_thr=0.0, max_per_img=10)",
)


def write_model(stem, base, overrides, dataset="CocoDataset", classes=CLASSES):
    """A config, and a random checkpoint with the training log that mmengine's runner adds."""
    config = stem.with_suffix(".py")
    checkpoint = stem.with_suffix(".pth")
    config.write_text(
        f"_base_ = {str(Path(mmdet.__file__).parent / '.mim/configs' / base)!r}\n"
        f"model = dict(backbone=dict(depth=18, base_channels=8),"
        f"neck=dict(in_channels=[8, 16, 32, 64]), {overrides})\n"
        f"test_dataloader = dict(dataset=dict(type={dataset!r}, pipeline=[dict(type='LoadImageFromFile'),"
        "dict(type='Resize', scale=(96, 64), keep_ratio=True), dict(type='LoadAnnotations'),"
        "dict(type='PackDetInputs', meta_keys=('img_id', 'ori_shape', 'img_shape', 'scale_factor'))]))\n"
    )
    torch.manual_seed(0)
    log = MessageHub(stem.name)
    log.update_scalar("train/loss", 1.0)
    stored = {
        "state_dict": get_state_dict(MODELS.build(Config.fromfile(config).model)),
        "meta": {"dataset_meta": {"classes": classes}} if classes else {},
        "message_hub": log.state_dict(),
    }
    save_checkpoint(stored, str(checkpoint))
    return str(config), str(checkpoint)


def write_references(directory, image):
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"
    register_all_modules()
    write_model(directory / "voc_faster_rcnn", *FASTER_RCNN, dataset="VOCDataset")
    write_model(directory / "unnamed_fcos", *FCOS, classes=None)
    expected = {}
    for name, definition in (("faster_rcnn", FASTER_RCNN), ("fcos", FCOS)):
        model = init_detector(*write_model(directory / name, *definition), "random", "cpu")
        instances = inference_detector(model, image).pred_instances
        expected[name] = {
            "classes": [CLASSES[label] for label in instances.labels],
            "boxes": instances.bboxes.tolist(),
            "scores": instances.scores.tolist(),
            "parameter_count": parameter_count(model)[""],
        }
    expected["fcos"]["macs"] = int(FlopAnalyzer(model, torch.zeros(1, 3, 64, 64)).by_operator()["conv"])
    (directory / "expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    write_references(Path(sys.argv[1]), sys.argv[2])
