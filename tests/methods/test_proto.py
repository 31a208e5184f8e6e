"""The parts that Proto R-CNN adds, on cases small enough to compute by hand."""

import math

import pytest
import torch

from fsodbench.methods.boxes import suppress_boxes
from fsodbench.methods.contract import BoxBatch, Support
from fsodbench.methods.fcos.targets import BACKGROUND, UNUSED, CellTargets, compute_cell_centres
from fsodbench.methods.proto.class_statistics import ClassStatistics
from fsodbench.methods.proto.ignore_regions import IgnoreMask
from fsodbench.methods.proto.postprocessing import apply_box_voting, apply_soft_nms
from fsodbench.methods.proto.size_prior import SizePrior
from fsodbench.methods.state import interpolate_weights


def test_metric_shrinks_direction_of_within_class_variance():
    statistics = ClassStatistics(classes=2, width=2)
    statistics.add_vectors(torch.tensor([[1.0, 3], [-1, 5]]), torch.tensor([0, 1]))
    statistics.add_vectors(torch.tensor([[1.0, -3], [-1, -5]]), torch.tensor([0, 1]))
    statistics.add_shots(torch.tensor([[[4.0, 0]], [[-1, 0]], [[7, 8]]]))
    # All the variance is along y, so it is twice the mean there and zero along x.
    torch.testing.assert_close(statistics.metric, torch.tensor([1, 3**-0.5]).diag())
    assert (statistics.sums / statistics.counts[:, None]).tolist() == [[2, 0], [-1, 0], [7, 8]]


def test_metric_is_identity_without_base_classes():
    statistics = ClassStatistics(classes=0, width=2)
    statistics.add_shots(torch.tensor([[[3.0, 1], [3, 7]]]))
    torch.testing.assert_close(statistics(statistics.sums), torch.tensor([[0.6, 0.8]]))


def test_ignore_mask_covers_similar_unlabelled_cells_but_not_labelled_margins():
    maps = torch.tensor([0.0, 1]).view(1, 2, 1, 1).repeat(1, 1, 1, 12)
    maps[0, :, 0, [2, 8]] = torch.tensor([[1.0], [0]])
    labelled_boxes = torch.tensor([[[19.0, 0, 31, 10], [0, 0, 0, 0]]])  # The second row is padding.
    extents = torch.tensor([[120.0, 10]])
    mask = IgnoreMask.from_similarity(maps, 10, torch.tensor([[2.0, 0]]), labelled_boxes, extents, 0.5)
    assigned = torch.tensor([[BACKGROUND] * 2 + [0] + [BACKGROUND] * 9])
    cells = mask.mask_cells(CellTargets(compute_cell_centres((1, 12), 10, maps.device)[None], assigned))
    assert (cells.assigned == UNUSED).flatten().nonzero().flatten().tolist() == [7, 8, 9]
    boxes = torch.tensor([[80.0, 0, 90, 10], [20, 0, 30, 10], [120, 10, 120, 10]])
    proposals = BoxBatch(boxes[None], torch.ones(1, 3), torch.zeros(1, 3))
    assert torch.equal(mask.mask_proposals(proposals)[0].boxes, boxes[1:])


def test_box_voting_weights_same_class_boxes_by_cubed_score():
    boxes = torch.tensor(
        [[0.0, 0, 10, 10], [0, 0, 10, 14.5], [0, 0, 10, 12], [0, 0, 10, 22], [30, 30, 30, 30]]
    )
    scores = torch.tensor([[0.8, 0.4, 0.7, 0.3, 0.2]])
    labels = torch.tensor([[0, 0, 1, 0, 0]])
    detections = suppress_boxes(BoxBatch(boxes[None], scores, labels), 0.4, 10)
    class_scores = scores[..., None] * torch.eye(2)[labels]
    (kept,) = apply_box_voting(detections, boxes[None], class_scores, 0.6)
    assert kept.boxes[:, 3].tolist() == pytest.approx([(8 * 10 + 14.5) / 9, 12, 30])
    assert kept.scores.tolist() == pytest.approx([0.8, 0.7, 0.2])


def test_soft_nms_decays_score_by_iou_with_higher_scored_box_of_same_class():
    boxes = torch.tensor([[0.0, 0, 10, 10], [0, 0, 10, 20], [0, 0, 10, 10], [5, 5, 5, 5], [5, 5, 5, 5]])
    scores = torch.tensor([[0.9, 0.8, 0.6, 0.2, 0.1]])
    labels = torch.tensor([[0, 0, 1, 0, 0]])
    (kept,) = apply_soft_nms(BoxBatch(boxes[None], scores, labels))
    assert kept.scores.tolist() == pytest.approx([0.9, 0.6, 0.8 * math.exp(-(0.5**2) / 0.5), 0.2, 0.1])
    assert kept.labels.tolist() == [0, 1, 0, 0, 0]
    padding = BoxBatch(boxes[None], torch.full_like(scores, -torch.inf), labels)
    assert not len(apply_soft_nms(padding)[0].boxes)


def test_size_prior_is_students_t_around_geometric_mean_of_shots():
    prior = SizePrior(classes=0, weight=1)
    sides = torch.tensor([10.0, 20, 40, 300])
    prior.fit_sizes(Support(None, None, torch.arange(1), torch.tensor([[10.0, 40]])))
    scale = math.sqrt(2 * math.log(2) ** 2 + 0.1**2 + 0.35**2 / 2)
    density = torch.distributions.StudentT(5, math.log(20), scale).log_prob(sides.log()).exp()
    boxes = torch.tensor([[0, 0, 2, 0.5]]) * sides[:, None]
    torch.testing.assert_close(prior(boxes)[:, 0], density / density[1])

    prior.fit_sizes(Support(None, None, torch.arange(2)))
    assert prior(boxes).tolist() == [[1, 1]] * 4


def test_weight_interpolation_affects_existing_parameters_only():
    layer = torch.nn.Linear(1, 1)
    layer.weight.data.fill_(2)
    with interpolate_weights(layer, 0.25):
        layer.weight.data.fill_(10)
        layer.bias = torch.nn.Parameter(torch.tensor([7.0]))
    assert (layer.weight.item(), layer.bias.item()) == (8, 7)
