"""Random batches of one shape, with varying object counts, classes and image sizes; and the test devices."""

from dataclasses import replace

import pytest
import torch

from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.conformance import Fixture, precompute_maps
from fsodbench.methods.contract import Batch, Images, Target, Targets

REQUIRES_GPU = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
DEVICES = ["cpu", pytest.param("cuda", marks=REQUIRES_GPU)]
_CAPACITY = 4


def create_fixture(method, recipe="tiny", study=None, **sections):
    detector = {"score_threshold": 0.0} | sections.pop("detector", {})
    return Fixture(resolve_settings(method, recipe, study, {"detector": detector, **sections}))


def create_batch(fixture, model, seed):
    """Two images, of which the second is narrower, with 0 to 4 objects and 0 to 1 ignored regions each."""
    rng = torch.Generator().manual_seed(seed)

    def sample_boxes(count):
        corners = 20 * torch.rand(count, 2, generator=rng)
        return torch.cat([corners, corners + 10 + 20 * torch.rand(count, 2, generator=rng)], dim=1)

    counts = [1 + seed % _CAPACITY, seed % 3]
    targets = [
        Target(
            sample_boxes(count),
            torch.randint(3, (count,), generator=rng),
            sample_boxes((seed + index) % 2),
            2 * seed + index,
        )
        for index, count in enumerate(counts)
    ]
    pixels = [
        torch.randint(256, (3, 64, width), generator=rng, dtype=torch.uint8) for width in (64, 52 + seed % 8)
    ]
    support = fixture.support.take(torch.randperm(3, generator=rng).tolist(), [seed % 3, (seed + 1) % 3])
    images, crops = (
        precompute_maps(model, x) for x in (Images.of(pixels, [(96, 96), (128, 100 + seed)]), support.crops)
    )
    return Batch(images, Targets.stack(targets, _CAPACITY), replace(support, crops=crops))
