import zlib

import numpy as np
import pytest
import torch
from golden_cases import generate_image
from PIL import Image

from fsodbench.bench.engine.inputs.loading import Loader
from fsodbench.bench.engine.runtime import Runtime
from fsodbench.data.imaging.images import read_image_info
from fsodbench.data.sampling.episodes import Supports
from fsodbench.data.transforms.augment import View
from fsodbench.data.transforms.crops import Crop, Cropping
from fsodbench.data.transforms.resize import QuerySize
from fsodbench.methods.backbones.resnet import ResNetC4

pytestmark = pytest.mark.golden
PIXEL_TOLERANCE = 1.001  # One 8-bit level, plus float32 rounding.


@pytest.fixture
def case(get_shared_path, tmp_path):
    arrays = np.load(get_shared_path("golden/preprocess.npz"))
    source = generate_image("source", *arrays["source_hw"], str(arrays["salt"]))
    assert zlib.crc32(source.tobytes()) == arrays["source_crc32"]
    Image.fromarray(source[..., ::-1]).save(tmp_path / "source.png")
    return arrays, read_image_info(tmp_path / "source.png"), Loader(None, Runtime("cpu", "fp32"))


@pytest.mark.parametrize(
    ("prefix", "short", "long", "pad_to"),
    [("meta_rcnn_voc", 600, 1000, 1), ("fpd_voc", 800, 1333, 1), ("fpd_coco", 800, 1333, 32)],
)
def test_queries_are_resized_normalised_and_padded_as_published(case, prefix, short, long, pad_to):
    arrays, image, loader = case
    images = loader.load_images([View.from_image(image, QuerySize(short_side_px=short, long_side_px=long))])
    query = ResNetC4(depth=14, width=4).normalise_pixels(images, pad_to)[0]

    assert [list(images.sizes[0]), list(query.shape[1:])] == arrays[f"{prefix}_query_hw"].tolist()
    factors = np.divide(images.sizes[0], images.original_sizes[0])[[1, 0, 1, 0]]
    np.testing.assert_allclose(factors, arrays[f"{prefix}_scale_factor"], rtol=1e-6)
    np.testing.assert_allclose(query[:, ::13, ::13], arrays[f"{prefix}_query"], rtol=0, atol=PIXEL_TOLERANCE)


@pytest.mark.parametrize(
    ("prefix", "mode", "tolerance"),
    [
        ("meta_rcnn_voc", "whole", 0.01),
        ("fpd_voc", "fpd_voc", PIXEL_TOLERANCE),
        ("fpd_coco", "fpd_coco", PIXEL_TOLERANCE),
    ],
)
def test_supports_are_cropped_and_masked_as_published(case, prefix, mode, tolerance):
    arrays, image, loader = case
    crops = [Crop(image, tuple(box), Cropping(mode=mode, side_px=224)) for box in arrays["boxes"].tolist()]
    support = loader.load_support(Supports([0], crops))
    inputs = ResNetC4(depth=14, width=4).build_support_input(support)

    # No tolerance: `Crop.compute_box` repeats the reference's float32 operations, and the mask truncates the
    # box, so an error in the last bit can move the mask's edge by a pixel.
    np.testing.assert_array_equal(support.boxes[0], arrays[f"{prefix}_support_box"])
    np.testing.assert_array_equal(inputs[:, 3].to(torch.uint8), arrays[f"{prefix}_mask"])
    np.testing.assert_allclose(inputs[:, :3, ::5, ::5], arrays[f"{prefix}_support"], rtol=0, atol=tolerance)
