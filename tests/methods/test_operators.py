"""RoIAlign, NMS and box arithmetic against torchvision, on each device."""

import pytest
import torch
from batch_cases import DEVICES
from torchvision import ops

from fsodbench.methods.boxes import compute_giou_loss, compute_pairwise_iou
from fsodbench.methods.ops.nms import select_boxes
from fsodbench.methods.ops.roi_align import roi_align

STRIDES = (8, 16)


def sample_boxes(*shape, spread=600):
    """Boxes that are thin, huge, and partly or wholly outside a 480 x 320 image."""
    corners = torch.rand(*shape, 2) * spread - 100
    return torch.cat([corners, corners + 2 ** (10 * torch.rand(*shape, 2) - 1)], dim=-1)


@pytest.fixture(autouse=True)
def seed_generator():
    torch.manual_seed(0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("bins", "step"), [(14, 1), (14, 2), (6, 1), (1, 1)])
def test_roi_align_and_its_gradient_equal_torchvisions(bins, step, device):
    levels = [torch.randn(2, 6, 320 // stride, 480 // stride, requires_grad=True) for stride in STRIDES]
    boxes, level = sample_boxes(2, 30), torch.randint(2, (2, 30))
    boxes[0, :2] = torch.tensor([[0.0, 0, 480, 320], [900, 900, 950, 950]])
    actual = roi_align(
        [x.to(device) for x in levels], STRIDES, boxes.to(device), level.to(device), bins, step
    ).cpu()
    fine, coarse = (
        ops.roi_align(x, list(boxes), bins, 1 / s, 0, True) for x, s in zip(levels, STRIDES, strict=True)
    )
    expected = torch.where(level.bool().view(-1, 1, 1, 1), coarse, fine)[..., ::step, ::step]
    torch.testing.assert_close(actual, expected, rtol=0, atol=5e-5)
    weights = torch.randn(actual.shape)
    torch.testing.assert_close(
        *(torch.autograd.grad(x, levels, weights) for x in (actual, expected)), rtol=0, atol=3e-4
    )


def test_roi_align_of_no_boxes_is_empty():
    assert roi_align([torch.randn(2, 6, 9, 9)], (8,), torch.zeros(2, 0, 4), None, 14, 2).shape == (0, 6, 7, 7)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("count", "limit", "group_count", "spread"),
    [(5, 9, 1, 50), (700, 100, 1, 300), (3000, 300, 1, 20), (3000, 1000, 20, 20)],
)
def test_nms_equals_torchvisions_for_each_group(count, limit, group_count, spread, device):
    boxes = sample_boxes(3, count, spread=spread)
    scores = torch.stack([torch.randperm(count) for _ in boxes]) - count / 2
    scores[1, ::3] = scores[2] = -torch.inf
    groups = torch.randint(group_count, (3, count))
    actual = select_boxes(boxes.to(device), scores.to(device), groups.to(device), 0.5, limit).tolist()
    for image, indices in enumerate(actual):
        members = [
            ((groups[image] == group) & scores[image].isfinite()).nonzero()[:, 0]
            for group in range(group_count)
        ]
        kept = torch.cat([rows[ops.nms(boxes[image, rows], scores[image, rows], 0.5)] for rows in members])
        expected = kept[scores[image, kept].argsort(descending=True)][:limit].tolist()
        assert indices == expected + [-1] * (limit - len(expected))


@pytest.mark.parametrize("device", DEVICES)
def test_nms_resolves_a_chain_in_which_each_box_overlaps_only_its_neighbours(device):
    starts = 3.0 * torch.arange(400, device=device)[None, :, None]
    boxes = starts * starts.new_tensor([1, 0, 1, 0]) + starts.new_tensor([0, 0, 10, 10])
    assert select_boxes(boxes, -starts[..., 0], None, 0.5, 200)[0].tolist() == list(range(0, 400, 2))


def test_iou_and_giou_equal_torchvisions_and_empty_boxes_overlap_nothing():
    first, second = sample_boxes(2, 40, spread=100)
    torch.testing.assert_close(compute_pairwise_iou(first[:7], second), ops.box_iou(first[:7], second))
    torch.testing.assert_close(compute_giou_loss(first, second), ops.generalized_box_iou_loss(first, second))
    assert not compute_pairwise_iou(torch.zeros(1, 4), torch.cat([second, torch.zeros(1, 4)])).any()
