"""With `mask_padding`, the padding of a support crop receives no attention and changes no output."""

from dataclasses import replace
from typing import get_args

import pytest
import torch
from PIL import Image

from fsodbench.bench.engine.inputs.reading import InputReader
from fsodbench.data.sampling.episodes import Supports
from fsodbench.data.transforms.crops import Crop, Cropping, Mode
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.contract import SupportFeatures
from fsodbench.methods.registry import find_part
from fsodbench.methods.support_cells import SupportCells
from fsodbench.types import ImageInfo

WAYS, CHANNELS, SIDE_PX = 3, 8, 64
STRIDES = (4, 8, 16)
# Two shots. The top 32 rows are padding in both, and the second also has 16 columns of it at the right.
VISIBLE_BOXES = torch.tensor([[0.0, 32, 64, 64], [0, 32, 48, 64]]).double().repeat(WAYS, 1, 1)
OBJECT_BOXES = torch.tensor([16.0, 40, 40, 56]).double().repeat(WAYS, 2, 1)
MASKED_CASES = [
    ("ffa", {}),
    ("ffa", {"form": "equations"}),
    ("drd", {"support_pool": 2}),
    ("dana", {}),
    ("dana", {"support_pool": 2}),
    ("xqsa", {"support_pool": 2}),
    ("xqsa", {"shots": "per_shot", "cross_scale": False}),
]


def generate_support(padding_seed):
    """Features that depend on `padding_seed` only in the cells outside `VISIBLE_BOXES`."""
    content_rng, padding_rng = (torch.Generator().manual_seed(seed) for seed in (0, padding_seed))
    levels = []
    for stride in STRIDES:
        shape = (WAYS, 2, CHANNELS, SIDE_PX // stride, SIDE_PX // stride)
        content, maps = (torch.randn(shape, generator=rng).double() for rng in (content_rng, padding_rng))
        for shot, (x1, y1, x2, y2) in enumerate((VISIBLE_BOXES[0] / stride).long().tolist()):
            maps[:, shot, :, y1:y2, x1:x2] = content[:, shot, :, y1:y2, x1:x2]
        levels.append(maps)
    return SupportFeatures(levels, STRIDES, OBJECT_BOXES, torch.arange(WAYS), VISIBLE_BOXES)


@torch.no_grad()
def run_aggregator(kind, settings, support):
    """The outputs and the recorded attention maps, with random weights and one novel class."""
    torch.manual_seed(1)
    aggregator = find_part("aggregator", kind)(CHANNELS, len(STRIDES), WAYS - 1, **settings).double()
    for parameter in aggregator.parameters():
        parameter.normal_(std=0.3)
    aggregator.add_classes(support)
    query = [torch.randn(2, CHANNELS, side, side).double() for side in (4, 2, 1)]
    with aggregator.tap.record_maps() as maps:
        return aggregator(query, aggregator.encode(support)), maps


@pytest.mark.parametrize(("kind", "settings"), MASKED_CASES)
def test_padding_changes_the_output_only_without_the_mask(kind, settings):
    masked, unmasked = (
        [run_aggregator(kind, settings | {"mask_padding": x}, generate_support(seed))[0] for seed in (1, 2)]
        for x in (True, False)
    )
    torch.testing.assert_close(*masked, rtol=1e-9, atol=1e-9)
    assert not torch.allclose(unmasked[0][0], unmasked[1][0], atol=1e-3)


@pytest.mark.parametrize(("kind", "settings"), MASKED_CASES)
def test_padding_receives_no_attention(kind, settings):
    _, maps = run_aggregator(kind, settings | {"mask_padding": True}, generate_support(1))
    over_support = [weights for key, weights in maps.items() if key[0] in ("pairs", "feature_query")]
    assert over_support
    for weights in over_support:
        padding, visible = weights.chunk(2, dim=-2)
        assert not padding.any()
        assert visible.sum(dim=(-2, -1)).min() > 0


@pytest.mark.parametrize("visible_boxes", [None, torch.tensor([0.0, 0, 64, 64]).repeat(WAYS, 2, 1)])
@pytest.mark.parametrize(("kind", "settings"), MASKED_CASES)
def test_the_mask_does_not_change_supports_without_padding(kind, settings, visible_boxes):
    support = replace(generate_support(1), visible_boxes=visible_boxes)
    outputs = [run_aggregator(kind, settings | {"mask_padding": x}, support)[0] for x in (True, False)]
    torch.testing.assert_close(*outputs, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("kind", "settings"), [("cam", {}), ("scalemix", {"context_width": 0})])
def test_aggregators_that_pool_the_object_need_no_mask(kind, settings):
    outputs = [run_aggregator(kind, settings, generate_support(seed))[0] for seed in (1, 2)]
    torch.testing.assert_close(*outputs, rtol=0, atol=1e-5)


def test_a_partly_visible_cell_is_weighted_by_its_visible_fraction():
    maps = torch.tensor([[1.0, 5.0], [100.0, 100.0]]).view(1, 1, 1, 2, 2)
    support = SupportFeatures([maps], (8,), None, None, torch.tensor([[[0.0, 0, 10, 8]]]))
    cells = SupportCells.from_level(support, 0, mask_padding=True)
    assert cells.bias.softmax(dim=-1).flatten().tolist() == pytest.approx([0.8, 0.2, 0, 0])
    assert cells.pool_mean(2).maps.item() == pytest.approx(0.8 * 1 + 0.2 * 5)
    assert cells.pool_max(2).maps.item() == 5


@pytest.mark.parametrize("method", ["ffa", "drd", "dana", "xqsa"])
@pytest.mark.parametrize("recipe", ["paper", "laptop", "demo", "tiny"])
def test_every_recipe_but_paper_masks_padding(recipe, method):
    aggregator = resolve_settings(method, recipe).parts["aggregator"]
    assert aggregator.get("mask_padding", False) == (recipe != "paper")


@pytest.mark.parametrize("flips", [(False, False), (True, True)])
@pytest.mark.parametrize("mode", get_args(Mode))
def test_visible_boxes_enclose_the_pixels_of_the_image(tmp_path, mode, flips):
    Image.new("RGB", (90, 30), "white").save(path := tmp_path / "white.png")
    image = ImageInfo(0, "white", width=90, height=30, path=path)
    crop = Crop(image, (2, 3, 52, 17), Cropping(mode=mode, side_px=SIDE_PX), flips=flips)
    host_support = InputReader(()).read_support(Supports([0], [crop]))
    support = host_support.attach_crops(host_support.crops.images, ()).take_first_shots()
    rows, columns = (support.crops.pixels[0][0] > 190).nonzero().T
    expected = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
    assert support.visible_boxes.flatten().tolist() == pytest.approx(list(map(int, expected)), abs=1)
