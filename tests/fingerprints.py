"""Each method's losses and scores on fixed weights and inputs. `python tests/fingerprints.py` refreshes them.

Stored results are reused while a method's settings and revisions stay the same, so its numbers must too.
"""

import json
import sys
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from method_cases import SMALL_BACKBONES, list_trained_methods

from fsodbench.methods.config.keys import describe_parts
from fsodbench.methods.config.resolution import resolve_settings
from fsodbench.methods.config.settings import build_model
from fsodbench.methods.contract import Batch, Images, Support, Target
from fsodbench.methods.state import get_cacheable_trunk, get_model_state
from fsodbench.store import make_key

PINNED_PATH = Path(__file__).parent / "methods" / "fingerprints.json"
CASES = [
    f"{method}/{recipe}" for recipe in ("tiny", "paper") for method in sorted(list_trained_methods(recipe))
] + [f"{method}/laptop" for method in ("dana", "frw", "xqsa")]  # Only that recipe has shared towers.


def _generate_noise(name, shape):
    """NumPy's samples, unlike torch's initialisers, are equal in every version and on every processor."""
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(tuple(shape))
    return torch.tensor(values, dtype=torch.float32)


def _generate_images(model, name, count):
    images = Images.of(
        list((128 + 50 * _generate_noise(name, (count, 3, 64, 64))).clamp(0, 255).to(torch.uint8))
    )
    trunk = get_cacheable_trunk(model)
    if trunk is None:
        return images
    # The trunk is timm's, and rounds to 16 bits, so its maps are replaced by noise.
    shapes = [(count, c, 64 // s, 64 // s) for c, s in zip(trunk.channels, trunk.strides, strict=True)]
    return replace(
        images, pixel_batch=None, map_batches=tuple(_generate_noise(name, shape) for shape in shapes)
    )


@torch.no_grad()
def compute_fingerprint(case):
    method, recipe = case.split("/")
    settings = resolve_settings(
        method, recipe, SMALL_BACKBONES.get(recipe), {"detector": {"score_threshold": 0.0}}
    ).prepare_inference()
    model = build_model(settings.parts, class_count=3)
    state = get_model_state(model)
    initial_rms = float(np.mean([x.square().mean().sqrt() for x in state.values() if x.numel() > 100]))
    for name, x in state.items():
        if x.ndim > 1:
            x.copy_(_generate_noise(name, x.shape) * x[0].numel() ** -0.5)
        elif x.is_floating_point():
            x.copy_((x if x.unique().numel() == 1 else 0) + 0.1 * _generate_noise(name, x.shape).abs())
    boxes = torch.tensor([[8.0, 8, 56, 56], [16, 12, 48, 52]]).repeat(3, 1, 1)
    support = Support(_generate_images(model, "supports", 6), boxes, torch.arange(3))
    images = _generate_images(model, "q", 2)
    objects = torch.tensor([[5.0, 7, 27, 30], [22, 25, 59, 61]])
    targets = [Target(objects + i, torch.tensor([i, 2]), objects[:0], seed=i) for i in range(2)]
    numbers = {name: float(x) for name, x in model.train().loss(Batch(images, targets, support)).items()}
    detections = model.eval().detect(images, model.encode(support))
    numbers |= {f"score{i}": float(x.scores[:3].mean()) for i, x in enumerate(detections)}
    return {
        "settings": make_key({slot: part[::2] for slot, part in describe_parts(settings.parts).items()}),
        "revisions": " ".join(
            f"{slot}={revision}" for slot, (_, revision, _) in describe_parts(settings.parts).items()
        ),
        "initial_rms": round(initial_rms, 4),
        "numbers": {name: round(x, 6) for name, x in numbers.items()},
    }


def has_same_numbers(old, new):
    return (
        old["numbers"].keys() == new["numbers"].keys()
        and all(np.isclose(old["numbers"][key], x, rtol=1e-3, atol=1e-5) for key, x in new["numbers"].items())
        and np.isclose(old["initial_rms"], new["initial_rms"], rtol=0.1)
    )


def needs_revision(old, new):
    return not has_same_numbers(old, new) and all(old[key] == new[key] for key in ("settings", "revisions"))


def read_fingerprints():
    return json.loads(PINNED_PATH.read_text()) if PINNED_PATH.exists() else {}


if __name__ == "__main__":
    pinned = read_fingerprints()
    current = {case: compute_fingerprint(case) for case in CASES}
    if unrevised := [
        case for case in CASES if case in pinned and needs_revision(pinned[case], current[case])
    ]:
        sys.exit(f"Increment `revision` on the part that changed the numbers of {', '.join(unrevised)}.")
    lines = ",\n".join(f'"{case}": {json.dumps(values)}' for case, values in current.items())
    PINNED_PATH.write_text(f"{{\n{lines}\n}}\n")
