"""The refiner of FCOS's shared towers, with constant outputs that give closed forms."""

from math import exp, log

import pytest
import torch

from fsodbench.methods.boxes import compute_pairwise_iou
from fsodbench.methods.contract import Target, Targets
from fsodbench.methods.fcos import refinement
from fsodbench.methods.fcos.refinement import BoxRefiner

LEVELS = [torch.zeros(1, 4, 8, 8), torch.zeros(1, 4, 4, 4)]
OBJECT = [10.0, 10, 30, 30]


def create_constant_refiner(*outputs):
    refiner = BoxRefiner(4, (8, 16))
    with torch.no_grad():
        refiner.output.weight.zero_()
        refiner.output.bias.copy_(torch.tensor(outputs))
    return refiner


def create_targets(boxes, ignored=(), seed=0):
    boxes, ignored = (torch.tensor(x, dtype=torch.float32).view(-1, 4) for x in (boxes, ignored))
    return Targets.stack([Target(boxes, torch.zeros(len(boxes), dtype=torch.long), ignored, seed)])


def test_deltas_shift_and_scale_the_box_and_quality_is_a_sigmoid():
    refiner = create_constant_refiner(1, 0, 0, 5 * log(2), log(3))
    boxes, qualities = refiner(LEVELS, torch.tensor([[OBJECT]]))
    assert boxes.flatten().tolist() == pytest.approx([12, 0, 32, 40], abs=1e-4)
    assert qualities.item() == pytest.approx(0.75)


def test_losses_skip_ignored_boxes_and_regress_only_boxes_near_an_object(monkeypatch):
    monkeypatch.setattr(refinement, "_JITTER_STD", 0.0)
    ignored = [40.0, 40, 60, 60]
    # Half of the object, whose target quality is 0.5; background; and an ignored object.
    boxes = torch.tensor([[[10.0, 10, 20, 30], [40, 0, 60, 20], ignored]])
    refiner = create_constant_refiner(0, 0, 0, 0, 1)
    losses = refiner.compute_losses(LEVELS, boxes, create_targets([OBJECT], [ignored]))
    assert losses["refined_box"].item() == pytest.approx((5 - 0.25 + 5 * log(2) - 0.25) / 4)
    assert losses["quality"].item() == pytest.approx((2 * log(1 + exp(1)) - 0.5) / 2)


@pytest.mark.parametrize("objects", [[], [OBJECT]])
def test_empty_and_huge_boxes_give_finite_losses_and_gradients(objects):
    refiner = BoxRefiner(4, (8, 16))
    boxes = torch.tensor([[[20.0, 20, 20, 20], [-4e6, -4e6, 4e6, 4e6]]])
    sum(refiner.compute_losses(LEVELS, boxes, create_targets(objects)).values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in refiner.parameters())


def test_training_moves_boxes_onto_a_new_object():
    torch.manual_seed(0)

    def create_example(x, y, seed):
        maps = torch.zeros(1, 4, 32, 32)
        maps[..., y : y + 10, x : x + 10] = 1
        return [maps], create_targets([[2 * x, 2 * y, 2 * x + 20, 2 * y + 20]], seed=seed)

    refiner = BoxRefiner(4, (2,))
    optimiser = torch.optim.Adam(refiner.parameters(), lr=0.002)
    for step in range(80):
        levels, targets = create_example(4 + step % 7, 4 + step % 5, step)
        optimiser.zero_grad()
        sum(refiner.compute_losses(levels, targets.boxes.expand(1, 16, 4), targets).values()).backward()
        optimiser.step()
    levels, targets = create_example(15, 14, 0)
    boxes = targets.boxes + torch.tensor([3.0, -2, 3, -2])
    assert compute_pairwise_iou(targets.boxes, boxes) < 0.65
    assert compute_pairwise_iou(targets.boxes, refiner(levels, boxes)[0].detach()) > 0.85
