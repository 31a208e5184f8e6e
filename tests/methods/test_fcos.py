"""FCOS's assignment, losses and decoding, on cases small enough to compute by hand."""

from math import exp, inf, log, sqrt

import pytest
import torch

from fsodbench.errors import StudyError
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.contract import Batch, Images, Support, SupportFeatures, Target, Targets
from fsodbench.methods.fcos.shared_head import compute_class_votes
from fsodbench.methods.fcos.targets import (
    BACKGROUND,
    UNUSED,
    CellTargets,
    assign_cells,
    compute_cell_centres,
    compute_centerness,
    crop_windows,
)
from fsodbench.methods.zoo.frw import Reweight
from fsodbench.methods.zoo.xqsa import XQSA


def create_target(boxes=(), labels=None, ignored=()):
    boxes, ignored = (torch.tensor(x, dtype=torch.float32).view(-1, 4) for x in (boxes, ignored))
    return Target(boxes, torch.tensor(labels or [0] * len(boxes), dtype=torch.long), ignored)


def format_assignment(objects, size_range=(0, inf), size=(32, 32)):
    """A 4 x 4 level of stride 8, whose centres are at 4, 12, 20 and 28."""
    extents = torch.tensor([size[::-1]], dtype=torch.float32)
    cells = assign_cells([torch.zeros(1, 1, 4, 4)], [8], [size_range], Targets.stack([objects]), extents)
    assigned = cells.assigned.view(4, 4)
    symbols = {BACKGROUND: ".", UNUSED: "x"}
    return " ".join("".join(symbols.get(cell, str(cell)) for cell in row) for row in assigned.tolist())


def test_cell_is_assigned_to_box_that_strictly_contains_its_centre():
    assert format_assignment(create_target([[4, 3, 21, 20]])) == ".00. .00. .... ...."


def test_smallest_box_is_assigned_regardless_of_order():
    large, small = [0, 0, 32, 24], [10, 10, 22, 14]
    assert format_assignment(create_target([large, small])) == "0000 0110 0000 ...."
    assert format_assignment(create_target([small, large])) == "1111 1001 1111 ...."


def test_level_assigns_cells_whose_maximum_side_distance_is_in_range():
    full_image = create_target(
        [[0, 0, 32, 32]]
    )  # The farthest side is 20 away from the inner cells, else 28.
    assert format_assignment(full_image, (0, 24)) == ".... .00. .00. ...."
    assert format_assignment(full_image, (24, inf)) == "0000 0..0 0..0 0000"


def test_padding_and_ignored_cells_are_unused_unless_positive():
    objects = create_target([[0, 0, 8, 8]], ignored=[[0, 0, 16, 16]])
    assert format_assignment(objects, size=(24, 32)) == "0x.. xx.. .... xxxx"
    assert format_assignment(create_target()) == ".... .... .... ...."


def test_centerness_is_one_at_centre_and_decreases_towards_sides():
    values = compute_centerness(torch.tensor([[5.0, 3, 5, 3], [1, 2, 4, 2], [1, 9, 9, 1]]))
    assert values.tolist() == pytest.approx([1, 1 / 2, 1 / 9])


@pytest.mark.parametrize("positive", [(0, 0), (5, 17), (11, 29), None])
def test_window_contains_positive_cell_and_aligns_maps_with_targets(positive):
    centres = compute_cell_centres((12, 30), 8, torch.device("cpu")).view(1, 12, 30, 2).expand(20, -1, -1, -1)
    assigned = torch.full((20, 12, 30), BACKGROUND)
    assigned[:, :, 20:] = UNUSED
    if positive:
        assigned[:, positive[0], positive[1]] = 0
    cells = CellTargets(centres.flatten(1, 2), assigned.flatten(1))
    (maps,), window = crop_windows([centres.movedim(-1, 1)], cells, 8, torch.arange(20))
    assert maps.shape == (20, 2, 8, 8)
    assert torch.equal(maps.movedim(1, -1).flatten(1, 2), window.centres)
    assert window.assigned.amax(dim=1).tolist() == [0 if positive else BACKGROUND] * 20
    if positive:
        assert window.centres[window.assigned == 0].unique(dim=0).tolist() == [
            [8 * x + 4 for x in positive[::-1]]
        ]


def test_last_level_has_unbounded_size_range():
    with torch.device("meta"):
        model = build_model(resolve_settings("frw", "paper").parts, class_count=1)
    assert model.size_ranges == [(0, 64), (64, 128), (128, inf)]


def build_constant_model(probability, centerness):
    """Every cell of every class predicts `probability`, `centerness`, and side distances of one stride."""
    model = build_model(resolve_settings("frw", "tiny").parts, class_count=2)
    with torch.no_grad():
        for tower in (model.head.classifier, model.head.regressor):
            tower[-1].weight.zero_()
        model.head.classifier[-1].bias.copy_(torch.tensor([probability, centerness]).logit())
        model.head.regressor[-1].bias.zero_()
    return model


PIXELS = torch.zeros(3, 16, 16)  # 16, 4 and 1 cells at strides 4, 8 and 16.
SUPPORT = Support(Images.of([PIXELS] * 2), torch.tensor([[[0.0, 0, 16, 16]]] * 2), torch.tensor([0, 1]))


def compute_losses(*targets):
    batch = Batch(Images.of([PIXELS] * len(targets)), targets, SUPPORT)
    return {name: x.item() for name, x in build_constant_model(0.2, 0.6).loss(batch).items()}


POSITIVE_FOCAL_LOSS = -0.25 * 0.8**2 * log(0.2)
NEGATIVE_FOCAL_LOSS = -0.75 * 0.2**2 * log(0.8)


def test_losses_of_two_positive_cells_match_closed_form():
    # The first box contains only the cell (6, 6), at its centre. The second, in the other image, contains
    # only (10, 6), 1 px from its left side and 3 from its right. Both lie within the predicted 8 x 8 boxes.
    losses = compute_losses(create_target([[4.5, 4.5, 7.5, 7.5]], [1]), create_target([[9, 5, 13, 7]], [0]))
    weight = sqrt(1 / 3)
    assert losses == pytest.approx(
        {
            "class": (2 * POSITIVE_FOCAL_LOSS + (2 * 2 * 21 - 2) * NEGATIVE_FOCAL_LOSS) / 2,
            "box": ((1 - 9 / 64) + weight * (1 - 8 / 64)) / (1 + weight),
            "centerness": (-log(0.6) - weight * log(0.6) - (1 - weight) * log(0.4)) / 2,
        },
        rel=1e-4,
    )


def test_window_excludes_only_outside_background_cells_from_losses():
    model = build_constant_model(0.2, 0.6)
    batch = Batch(Images.of([PIXELS]), [create_target([[9, 5, 13, 7]])], SUPPORT)
    full_losses = model.loss(batch)
    model.window_cells = 2
    window_losses = model.loss(batch)
    assert (full_losses.pop("class") - window_losses.pop("class")).item() == pytest.approx(
        2 * 12 * NEGATIVE_FOCAL_LOSS, rel=1e-4
    )
    assert window_losses == full_losses


def test_balanced_loss_weights_objects_equally():
    # One cell is at the first box's centre. The second contains (6, 10) and (10, 10), each 1 px from a side.
    model = build_constant_model(0.2, 0.6)
    objects = create_target([[4.5, 4.5, 7.5, 7.5], [5, 9, 11, 11]])
    model.balanced = True
    losses = model.loss(Batch(Images.of([PIXELS]), [objects], SUPPORT))
    weight = sqrt(1 / 5)
    assert losses["class"].item() == pytest.approx(
        (3 * POSITIVE_FOCAL_LOSS + (2 * 21 - 3) * NEGATIVE_FOCAL_LOSS) / 3, rel=1e-4
    )
    assert losses["centerness"].item() == pytest.approx(
        (-log(0.6) - weight * log(0.6) - (1 - weight) * log(0.4)) / 2, rel=1e-4
    )


def test_only_class_loss_is_nonzero_without_objects():
    # The ignored box contains the centre (2, 2) alone.
    losses = compute_losses(create_target(ignored=[[0, 0, 3, 3]]))
    assert losses == pytest.approx(
        {"class": 2 * 20 * NEGATIVE_FOCAL_LOSS, "box": 0, "centerness": 0}, rel=1e-4
    )


def test_detections_have_geometric_mean_scores_and_original_coordinates():
    model = build_constant_model(0.2, 0.8).eval()
    images = Images.of([PIXELS], [(32, 48)])
    with torch.no_grad():
        (detections,) = model.detect(images, model.encode(SUPPORT))
    assert detections.scores.tolist() == pytest.approx([0.4] * len(detections.scores))
    for label in (0, 1):
        boxes = detections.boxes[detections.labels == label].round().tolist()
        assert [6, 4, 30, 20] in boxes  # The cell at (6, 6).
        assert [0, 0, 48, 32] in boxes  # The coarsest cell, clipped.


SHARED_HEAD = {"kind": "shared_towers", "width": 16, "kernels": [3], "groups": 0, "stride_units": True}


def build_shared_model(method="frw", **variant):
    settings = resolve_settings(
        method, "tiny", variant={"head": SHARED_HEAD, "detector": {"kind": "fcos"}} | variant
    )
    return build_model(settings.parts, class_count=2)


def build_constant_shared_model(monkeypatch, **head_settings):
    """Every cell has objectness 0.2 and centerness 0.8, and the match logits 1 for way 0 and 3 for way 1."""
    model = build_shared_model(head=SHARED_HEAD | head_settings)
    with torch.no_grad():
        for layer in (model.head.classifier[-1], model.head.regressor[-1], model.head.matcher[-1]):
            layer.weight.zero_()
        model.head.classifier[-1].bias.copy_(torch.tensor([0.2, 0.8]).logit())
        model.head.match_weights[:, 0] = torch.tensor([-1.0, 1.0])  # x ** 2 - x

    def create_constant_maps(query, memory, indices):
        roots = torch.tensor([1 + 5**0.5, 1 + 13**0.5]).view(1, 2, 1, 1, 1) / 2
        return [roots.expand(len(index), -1, model.backbone.channels, 1, index.shape[1]) for index in indices]

    monkeypatch.setattr(model.aggregator, "forward_cells", create_constant_maps)
    return model


@pytest.mark.parametrize("method", ["frw", "dana", "xqsa", "scalemix", "ffa"])
@torch.no_grad()
def test_forward_cells_equals_forward_at_those_cells(method):
    torch.manual_seed(0)
    model = build_shared_model(method)
    query = model.backbone(Images.of(list(255 * torch.rand(2, 3, 32, 48))))
    memory = model.encode(SUPPORT).aggregator
    indices = [torch.randint(maps.shape[2:].numel(), (2, 5)) for maps in query]
    selected = model.aggregator.forward_cells(query, memory, indices)
    for cells, maps, index in zip(selected, model.aggregator(query, memory), indices, strict=True):
        for image in range(2):
            torch.testing.assert_close(cells[image, ..., 0, :], maps[image].flatten(-2)[..., index[image]])


def test_subclass_forward_is_not_bypassed_by_inherited_forward_cells():
    class Doubling(XQSA):
        def forward(self, query, memory):
            return [2 * maps[:, None] for maps in query]

    (cells,) = Doubling(1, 1, 1).forward_cells(
        [torch.arange(4.0).view(1, 1, 2, 2)], {}, [torch.tensor([[3]])]
    )
    assert cells.item() == 6


def test_towers_learn_one_class_and_matcher_weights_objects_equally(monkeypatch):
    # The first box contains one cell, and the second two.
    objects = create_target([[4.5, 4.5, 7.5, 7.5], [5, 9, 11, 11]], [1, 0])
    losses = build_constant_shared_model(monkeypatch).loss(Batch(Images.of([PIXELS]), [objects], SUPPORT))
    assert losses["class"].item() == pytest.approx(
        (3 * POSITIVE_FOCAL_LOSS + 18 * NEGATIVE_FOCAL_LOSS) / 3, rel=1e-4
    )
    assert losses["match"].item() == pytest.approx((log(1 + exp(-2)) + log(1 + exp(2))) / 2, rel=1e-4)


@pytest.mark.parametrize(("ignore_above", "negative_count"), [(0.3, 20), (0.1, 1)])
def test_confident_cells_outside_all_boxes_are_ignored(monkeypatch, ignore_above, negative_count):
    model = build_constant_shared_model(monkeypatch, ignore_above=ignore_above)
    # The box contains one cell of the finest level, which is positive, and one of the next, which is not.
    objects = create_target([[3, 3, 7.5, 7.5]], [1])
    losses = model.loss(Batch(Images.of([PIXELS]), [objects], SUPPORT))
    expected_loss = POSITIVE_FOCAL_LOSS + negative_count * NEGATIVE_FOCAL_LOSS
    assert losses["class"].item() == pytest.approx(expected_loss, rel=1e-4)


@pytest.mark.parametrize(("quality_power", "factor"), [(1.0, 0.25), (0.5, 0.5)])
@torch.no_grad()
def test_score_is_multiplied_by_a_power_of_the_quality(monkeypatch, quality_power, factor):
    model = build_constant_shared_model(monkeypatch, refined_samples=4, quality_power=quality_power).eval()
    model.head.refiner.output.weight.zero_()
    model.head.refiner.output.bias[4] = -log(3)
    (detections,) = model.detect(Images.of([PIXELS]), model.encode(SUPPORT))
    assert detections.scores.max().item() == pytest.approx(factor * 0.4 / (1 + exp(-2)), rel=1e-4)


def test_quality_power_without_a_refiner_is_rejected():
    with pytest.raises(StudyError, match=r"quality_power = 0\.5 needs head\.refined_samples"):
        build_shared_model(head=SHARED_HEAD | {"quality_power": 0.5})


def test_match_loss_is_zero_without_objects(monkeypatch):
    assert (
        build_constant_shared_model(monkeypatch).loss(Batch(Images.of([PIXELS]), [create_target()], SUPPORT))[
            "match"
        ]
        == 0
    )


@torch.no_grad()
def test_score_is_the_towers_score_times_the_softmax_over_classes(monkeypatch):
    model = build_constant_shared_model(monkeypatch).eval()
    (detections,) = model.detect(Images.of([PIXELS]), model.encode(SUPPORT))
    for label, probability in enumerate([1 / (1 + exp(2)), 1 / (1 + exp(-2))]):
        scores = detections.scores[detections.labels == label].tolist()
        assert scores and scores == pytest.approx([0.4 * probability] * len(scores), rel=1e-4)


def test_class_votes_average_overlapping_boxes_and_scale_by_their_total_score():
    boxes = torch.tensor([[[0.0, 0, 10, 10], [0, 0, 10, 9], [20, 20, 30, 30]]])
    probabilities = torch.tensor([[[1.0, 0], [0, 1], [0.5, 0.5]]])
    (votes,) = compute_class_votes(boxes, torch.tensor([[0.75, 0.25, 0.25]]), probabilities, 0.6)
    expected = (
        torch.tensor([[0.75, 0.25]] * 2 + [[0.5, 0.5]]) * torch.tensor([[1 / 64]] * 2 + [[1 / 256]]) ** 0.25
    )
    torch.testing.assert_close(votes, expected)


def test_object_mean_gate_is_the_area_weighted_mean_inside_the_box():
    maps = torch.tensor([[-4.0, 8], [100, 100]]).view(1, 1, 1, 2, 2)
    support = SupportFeatures([maps], (8,), torch.tensor([[[2.0, 0, 10, 8]]]), torch.tensor([0]))
    gates = Reweight(1, 1, 1, gate="object_mean").encode(support)["gates"]
    assert gates.item() == pytest.approx((6 * -4 + 2 * 8) / 8)
