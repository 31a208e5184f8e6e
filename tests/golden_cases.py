"""The weights and images that the golden arrays were computed from, rebuilt from their salt."""

import csv
import zlib
from functools import cache

import numpy as np
import torch

GAINS = {
    "backbone.conv1.": 0.05,
    "meta_conv.": 0.05,
    "layer4.": 2.4,
    "rpn_cls.": 2.0,
    "rpn_reg.": 0.4,
    "fc_cls.": 7.0,
    "fc_reg.": 4.0,
    "linear3.": 0.5,
    "query_embed": 24.0,
    "dummy": 32.0,
    "distillation.w_qk.": 3.0,
    "assignment.w_qk.": 1.5,
    "assignment.linear.": 2.0,
}


def _create_rng(salt, name):
    return np.random.RandomState(zlib.crc32(f"{salt}:{name}".encode()))


def _generate_weight(name, shape, salt):
    if name.endswith("num_batches_tracked"):
        return torch.tensor(0)
    noise = _create_rng(salt, name).uniform(-1.0, 1.0, shape)
    if not shape:
        values = 0.75 + 0.1 * noise
    elif len(shape) > 1:
        rows = noise.reshape(shape[0], -1)
        gain = next((gain for part, gain in GAINS.items() if part in name), 1.6)
        values = (rows - rows.mean(axis=1, keepdims=True)) * gain * (3.0 / rows.shape[1]) ** 0.5
    elif name.endswith("running_var"):
        values = 1.0 + 0.3 * noise
    elif name.endswith("weight"):
        values = (1.0 + 0.2 * noise) * (0.2 if ".bn3." in name else 0.7 if "downsample" in name else 1.0)
    else:
        values = 0.1 * noise - 0.05 * name.endswith("bn3.bias")
        values[-1] += 7.0 * name.endswith("fc_cls.bias")
    return torch.from_numpy(np.asarray(values, np.float32).reshape(shape))


def read_keys(path):
    """The shape and kind (trainable, frozen or buffer) of each published key."""
    with path.open(newline="") as file:
        return {
            row["key"]: (tuple(int(side) for side in row["shape"].split("x") if side), row["kind"])
            for row in csv.DictReader(file)
        }


def generate_state_dict(keys, salt):
    get_weight = cache(_generate_weight)  # The support backbone names the same tensors.
    return {key: get_weight(key.removeprefix("support_"), shape, salt) for key, (shape, _) in keys.items()}


def generate_image(name, height, width, salt):
    """Height x width x 3 bytes, in BGR order."""
    sample_integers = _create_rng(salt, name).randint
    rows, columns = np.mgrid[:height, :width]
    pixels = np.zeros((height, width, 3), np.int64) + sample_integers(64, 192, 3)
    for _ in range(12):
        y, x, h, w, a, b, period = map(sample_integers, (height, width, height // 3, width // 3, 5, 5, 12))
        patch = np.s_[max(y - h - 7, 0) : y + h + 8, max(x - w - 7, 0) : x + w + 8]
        stripes = ((a - 2) * rows[patch] + (b - 2) * columns[patch]) // (period + 2) % 2
        pixels[patch] = sample_integers(16, 240, (2, 3))[stripes]
    return (pixels + sample_integers(-16, 17, pixels.shape)).astype(np.uint8)


def to_rgb_tensor(bgr):
    """[3, height, width] in RGB order, which is the model input format."""
    return torch.from_numpy(bgr).permute(2, 0, 1).flip(0)
