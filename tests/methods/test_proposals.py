"""The RPN's candidate limits and delta clamping, which the golden cases do not reach."""

import pytest
import torch

from fsodbench.methods.backbones.resnet import ResNetC4
from fsodbench.methods.boxes import decode_deltas
from fsodbench.methods.rcnn.rpn import RPN, AnchorOutputs


def compute_proposals(anchors):
    """Proposals from anchors that are given by descending score, and shuffled before the RPN reads them."""
    order = torch.randperm(len(anchors), generator=torch.Generator().manual_seed(0))
    logits = torch.column_stack([-order / 1000, torch.zeros(len(order))])
    outputs = AnchorOutputs(anchors[order], logits[None], torch.zeros(1, len(order), 4))
    rpn = RPN(ResNetC4(depth=14, width=4))
    return rpn.propose_regions(outputs, torch.tensor([[800.0, 800]]))[0].boxes.tolist()


def test_only_top_6000_anchors_enter_nms():
    duplicate = [0, 0, 50, 50]
    last_included = [100, 100, 150, 150]
    first_excluded = [200, 200, 250, 250]
    assert compute_proposals(torch.tensor([duplicate] * 5999 + [last_included, first_excluded]).float()) == [
        duplicate,
        last_included,
    ]


def test_empty_clipped_boxes_count_towards_candidate_limit_and_are_dropped():
    outside = [900, 0, 950, 50]
    last_included = [700, 700, 900, 900]
    first_excluded = [200, 200, 250, 250]
    assert compute_proposals(torch.tensor([outside] * 5999 + [last_included, first_excluded]).float()) == [
        [700, 700, 800, 800]
    ]


def test_top_300_boxes_after_nms_are_kept():
    corners = 20.0 * torch.cartesian_prod(torch.arange(30), torch.arange(30))
    disjoint_boxes = torch.cat([corners, corners + 10], dim=1)
    assert compute_proposals(disjoint_boxes) == disjoint_boxes[:300].tolist()


def test_log_sizes_are_clamped_on_both_sides_and_shifts_are_not():
    x1, y1, x2, y2 = decode_deltas(torch.tensor([9.0, 0, 30, -30]), torch.tensor([-8.0, -8, 8, 8])).tolist()
    assert (x2 - x1, y2 - y1, (x1 + x2) / 2) == pytest.approx((1000, 16 * 16 / 1000, 9 * 16), rel=1e-5)
